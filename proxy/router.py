"""Which route takes which statement."""

from dataclasses import replace

from proxy import ddl, dml, explain, relational
from proxy.dml.copy_to import Copying, copied_query
from proxy.errors import NATIVE_GAPS, NotNative, SqlError, State, is_declined
from proxy.fallback import WithFallback
from proxy.search.native import prepare_select
from proxy.session.context import Context
from proxy.session.prepared import Prepared, Routes
from proxy.session.session_functions import prepare_session_functions
from proxy.session.tables import IsView, Temporaries, may_be_catalog
from sqlparse_ext.expressions import Call, Column, Constant, ConstantKind, Star
from sqlparse_ext.statements import CopyTo, Query, Select, Statement, Target, Unsupported


async def prepare(context: Context, statement: Statement, oids: tuple[int, ...]) -> Prepared:
    """`oids` has the type of each of the statement's parameters, or 0 to have it inferred."""
    command = statement.command
    may_be_temporary = not isinstance(command, Query | CopyTo)
    if may_be_temporary and (
        prepared := await relational.prepare_temporary(context, statement, oids)
    ):
        return prepared
    return await _ROUTES[type(command)](context, statement, command, oids)


async def _query(
    context: Context, statement: Statement, query: Query, oids: tuple[int, ...]
) -> Prepared:
    select, companion = query.select, context.services.companion
    if select and _may_be_native(context, select):
        try:
            if select.table is None and (answer := prepare_session_functions(select, oids)):
                return answer
            if select.table and len(select.targets) == 1:
                select = _counting_rows(select, select.targets[0])
            native = await prepare_select(context, statement, select, oids)
            may_decline = (select.where or select.order or _computes(select)) and not (
                select.hybrid or companion.unavailable
            )
            return WithFallback(native, statement) if may_decline else native
        except NotNative as error:
            if companion.unavailable and not isinstance(error, IsView):
                error.hint = f"{error.hint or ''} {companion.unavailable}".strip()
                raise
        except SqlError as error:
            if companion.unavailable or not _companion_may_answer(error, statement, select):
                raise
    return await relational.prepare(context, statement, oids)


def _computes(select: Select) -> bool:
    return any(not isinstance(each.expression, Column | Constant | Star) for each in select.targets)


def _companion_may_answer(error: SqlError, statement: Statement, select: Select) -> bool:
    if error.sqlstate in NATIVE_GAPS:
        return not statement.searches
    if is_declined(error):
        return not select.hybrid
    # A column that Milvus does not hand out: see relational/unreadable.py.
    return error.sqlstate == State.FEATURE_NOT_SUPPORTED and any(
        isinstance(each.expression, Column) and each.expression.position == error.position
        for each in select.targets
    )


def _counting_rows(select: Select, target: Target) -> Select:
    """count(1) is count(*)."""
    match target.expression:
        case Call("count", (Constant(ConstantKind.INTEGER, _, position),)) as call:
            count = replace(call, arguments=(Star((), position),))
            return replace(select, targets=(replace(target, expression=count),))
    return select


def _may_be_native(context: Context, select: Select) -> bool:
    if (table := select.table) is None:
        return True
    return not (may_be_catalog(context, table) or context.attached(Temporaries).hides(table))


async def _copy_to(
    context: Context, statement: Statement, command: CopyTo, oids: tuple[int, ...]
) -> Prepared:
    if statement.parameter_count:
        raise SqlError(State.UNDEFINED_PARAMETER, "COPY takes no parameters")
    text = await copied_query(context, command)
    with text.map_error_positions():
        query = await prepare(context, relational.parse_query(text.sql), ())
    return Copying(query, text, command)


async def _unsupported(
    context: Context, statement: Statement, command: Unsupported, oids: tuple[int, ...]
) -> Prepared:
    raise SqlError(
        State.FEATURE_NOT_SUPPORTED,
        f"{command.description} is not supported",
        position=statement.position,
    )


_ROUTES: Routes = {
    Query: _query,
    CopyTo: _copy_to,
    Unsupported: _unsupported,
    **dml.ROUTES,
    **ddl.ROUTES,
    **explain.ROUTES,
}
