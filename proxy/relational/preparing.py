"""Prepares a relational statement: finds its tables, plans it, and has PostgreSQL describe it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from proxy.catalog.schema import Field
from proxy.catalog.scope import choose_partitions, match_name
from proxy.companion import column_names
from proxy.errors import SqlError, State
from proxy.pgtypes import TEXT
from proxy.relational.capture import check_captures, find_ahead
from proxy.relational.copy_from import CopyIntoTemporary
from proxy.relational.dynamic_keys import retype
from proxy.relational.embed_calls import EmbedCalls
from proxy.relational.held_catalog import show_held
from proxy.relational.names import Names, Origin, Stored
from proxy.relational.parsing import outline_of
from proxy.relational.plan import InputColumn, Plan
from proxy.relational.planner import plan_statement
from proxy.relational.running import Relational
from proxy.relational.search_calls import expand_search_calls
from proxy.relational.searches import check_sort_keys, search_values
from proxy.relational.session_calls import check_calls, find_clock_literals
from proxy.relational.spelling import find_leniently
from proxy.relational.text import Edit, Text, covers, edited, numbering
from proxy.relational.view_calls import Expansion
from proxy.session.context import Context
from proxy.session.mirrors import Mirrors
from proxy.session.prepared import Columns, Prepared
from proxy.session.tables import (
    find_collection,
    is_on_path,
    is_temporary,
    may_be_catalog,
    means_temporary,
    require_collection,
)
from proxy.threads import run_in_thread_if_large
from sqlparse_ext.outline import Item, Outline
from sqlparse_ext.statements import CreateTemporary, Statement, Table

Relations = Mapping[str, Sequence[InputColumn]]

_SET_FUNCTIONS = """SELECT proname, pg_catalog.bool_or(prokind = 'a')::pg_catalog.text
FROM pg_catalog.pg_proc WHERE prokind <> 'f' OR proretset GROUP BY 1"""
_ON_TEMPORARIES = {
    *("SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt", "CopyStmt"),
    *("CreateStmt", "CreateTableAsStmt", "CreateSeqStmt", "IndexStmt", "AlterTableStmt"),
    *("RenameStmt", "DropStmt", "TruncateStmt", "VacuumStmt"),
}


async def prepare(context: Context, statement: Statement, oids: tuple[int, ...]) -> Relational:
    return await prepare_text(context, Text([(statement.text, statement.position, True)]), oids)


async def prepare_temporary(
    context: Context, statement: Statement, oids: tuple[int, ...]
) -> Prepared | None:
    """None unless the statement makes or changes temporary relations."""
    temporaries = context.temporaries
    if not isinstance(statement.command, CreateTemporary):
        text = statement.text.lower()
        if not any(name.lower().replace('"', '""') in text for name in temporaries.names):
            return None
    try:
        outline = await outline_of(statement.text)
    except SqlError:  # one of Milvus's own commands
        return None
    if outline.kind not in _ON_TEMPORARIES or not any(
        [await means_temporary(context, *path) for path in outline.changed]
    ):
        return None
    if outline.kind == "CreateTableAsStmt" and not outline.blocks[1:]:
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            "CREATE TABLE AS EXECUTE is not supported",
            hint="Write the prepared statement's query in its place.",
        )
    if outline.kind == "CopyStmt":
        return CopyIntoTemporary(statement, outline.changed[0][-1])
    return await prepare(context, statement, oids)


async def prepare_text(
    context: Context, text: Text, oids: Sequence[int], relations: Relations | None = None
) -> Relational:
    return await _Preparation(context, relations or {}, dynamic_keys=True).prepare(text, oids)


async def _prepare_without(
    text: Text,
    oids: Sequence[int],
    relations: Relations,
    dynamic_keys: bool,
    context: Context,
    withheld: frozenset[int],
) -> Relational:
    return await _Preparation(context, relations, withheld, dynamic_keys=dynamic_keys).prepare(
        text, oids
    )


class _Preparation:
    def __init__(
        self,
        context: Context,
        relations: Relations,
        withheld: frozenset[int] = frozenset(),
        *,
        dynamic_keys: bool,
    ) -> None:
        self._withheld, self._expansion = withheld, Expansion(context, relations)
        self._context, self._relations, self._dynamic_keys = context, relations, dynamic_keys
        self._mirrors = Mirrors(context)
        self._workspace = context.workspace
        self._temporaries = context.temporaries
        self._stored: dict[Item, Stored] = {}
        self._supplied: dict[Item, Sequence[InputColumn]] = {}
        self._temporary: set[Item] = set()
        self._around: Sequence[Field] = ()  # the embedded columns of a statement that it is part of
        self._reads_catalog = False
        self._written = Text([])  # before views are written out
        self._with_views: Text | None = None

    async def prepare(self, text: Text, oids: Sequence[int]) -> Relational:
        with text.map_error_positions():
            outline = await outline_of(text.sql)
            expanded = await expand_search_calls(outline)
        if expanded:
            if len(expanded.sql) > self._context.config.limits.statement_bytes:
                raise SqlError(
                    State.PROGRAM_LIMIT_EXCEEDED, "milvus_search makes the query too long"
                )
            return await self.prepare(expanded.within(text), oids)
        self._written = text
        with text.map_error_positions():
            self._with_views = await self._expansion.expand(outline)
        if self._with_views:
            text = self._with_views.within(text)
            with text.map_error_positions():
                outline = await outline_of(text.sql)
        with text.map_error_positions():
            check_calls(outline)
            check_sort_keys(outline)
            self._check_changed(outline)
            await self._find_tables(outline)
        try:
            return await self._prepare(text, outline, oids)
        except RecursionError:
            problem = "too many WITH queries depend on each other"
            raise SqlError(State.STATEMENT_TOO_COMPLEX, problem) from None

    def _check_changed(self, outline: Outline) -> None:
        for path in outline.changed:
            if not self._temporaries.holds(*path):
                raise SqlError(
                    State.FEATURE_NOT_SUPPORTED,
                    f'"{path[-1]}" is not temporary, and cannot be changed in this statement',
                    hint="Give it a statement of its own.",
                )

    async def _find_tables(self, outline: Outline) -> None:
        for item in outline.items():
            if (table := item.table) is None:
                continue
            if not table.qualifiers and table.name.text in self._relations:
                self._supplied[item] = self._relations[table.name.text]
            elif await is_temporary(self._context, table):
                self._temporary.add(item)
            elif stored := await self._find(table):
                self._stored[item] = stored
        self._reads_catalog |= not (self._stored or self._supplied)
        await self._mirrors.include(each.collection for each in self._stored.values())
        if self._reads_catalog:
            await self._mirrors.refresh()

    async def _find(self, table: Table) -> Stored | None:
        context = self._context
        if may_be_catalog(context, table):
            self._reads_catalog = True
            await self._mirrors.refresh()
            if table.qualifiers or not match_name(table.name, self._mirrors.names()):
                return None
            collection = await find_collection(context, table)
            if collection is None or not is_on_path(context, table):
                return None
        else:
            collection = await require_collection(context, table)
        known = await context.engine.partitions(collection) if table.partitions else ()
        named = zip(column_names(collection), collection.fields, strict=True)
        fields = {name: field for name, field in named if field.readable}
        if of_view := self._expansion.fields.get(table.position):
            fields = {name: field for name, field in fields.items() if field.name in of_view}
        return Stored(collection, fields, choose_partitions(table, collection, known))

    async def _prepare(self, text: Text, outline: Outline, given: Sequence[int]) -> Relational:
        oids = list(given)
        values = await self._prepare_values(text, outline, oids)
        numbers = {position: number for number, position in enumerate(values, len(oids) + 1)}
        value_oids = [(each.columns or ())[0].type_oid for each in values.values()]
        lenient, retyped = dict[int, Origin](), dict[int, str]()
        tables, functions = (self._stored, self._temporary), await self._set_functions()
        named = partial(Names, outline, *tables, lenient, retyped, functions)
        with text.map_error_positions():
            lenient |= find_ahead(named())
            while True:
                names = named()
                plan = await run_in_thread_if_large(
                    len(text.sql),
                    plan_statement,
                    names,
                    self._supplied,
                    [*oids, *value_oids],
                    numbers,
                    self._withheld,
                )
                try:
                    resolved, columns = await self._describe(plan, outline, oids)
                    break
                except SqlError as error:
                    found, forms = self._find_leniently(names, error), retype(names, error)
                    if not (found or forms):
                        raise
                    lenient |= found
                    retyped |= forms
            check_captures(names, plan.removed)
        if resolved != tuple(oids):  # conditions are to take parameters as PostgreSQL does
            with text.map_error_positions():
                plan = await run_in_thread_if_large(
                    len(text.sql),
                    plan_statement,
                    named(),
                    self._supplied,
                    [*resolved, *value_oids],
                    numbers,
                    self._withheld,
                )
        return Relational(
            plan=plan,
            outline=outline,
            origin=text,
            oids=resolved,
            columns=columns,
            values={numbers[position]: query for position, query in values.items()},
            embed_calls=EmbedCalls(outline, plan, resolved, self._embedded_columns()),
            clock_literals=await find_clock_literals(
                outline, partial(self._describe, plan, outline, resolved)
            ),
            reads_catalog=self._reads_catalog,
            temporaries=self._temporaries.version,
            search_path=self._context.settings["search_path"],
            table_oids=tuple(map(self._mirrors.mirrored_oid, plan.collections)),
            views=tuple(self._expansion.views),
            loose_names=self._loose_names(outline, lenient),
            withheld=self._withheld,
            prepare_without=partial(
                _prepare_without, self._written, resolved, self._relations, self._dynamic_keys
            ),
        )

    def _embedded_columns(self) -> list[Field]:
        fields = (field for each in self._stored.values() for field in each.fields.values())
        return [*self._around, *(each for each in fields if each.embedding)]

    def _loose_names(self, outline: Outline, lenient: Mapping[int, Origin]) -> dict[int, str]:
        """By their positions before views were written out. Those in views all have a table."""
        source = self._with_views or Text([(outline.text, 0, True)])
        return {
            source.origin(each.position) or 0: lenient[each.position].item.alias
            for block in outline.blocks
            for each in block.references
            if each.position in lenient and not each.qualifiers
        }

    async def _prepare_values(
        self, text: Text, outline: Outline, oids: list[int]
    ) -> dict[int, Relational]:
        """The subqueries of searches that stand by themselves. They settle types in `oids`."""
        values = {}
        for span in search_values(outline, self._stored):
            alone = edited(outline.text, numbering(outline), span).within(text)
            query = Text([("SELECT ", None, False), *alone.pieces])
            with suppress(SqlError):  # it is correlated, or PostgreSQL will say what else is wrong
                inner = _Preparation(self._context, {}, dynamic_keys=False)
                inner._around = self._embedded_columns()
                values[span.start] = prepared = await inner.prepare(query, oids)
                oids[:] = prepared.oids
        return values

    def _find_leniently(self, names: Names, error: SqlError) -> dict[int, Origin]:
        if error.sqlstate != State.UNDEFINED_COLUMN or error.position in (None, *names.lenient):
            return {}
        found = find_leniently(names, error.position or 0)
        return {
            at: each for at, each in found.items() if self._dynamic_keys or not each.field.dynamic
        }

    async def _set_functions(self) -> Mapping[str, bool]:
        account = self._context.account
        if self._stored and not account.set_functions:
            try:
                rows = await (await self._workspace.backend()).rows(_SET_FUNCTIONS)
            finally:
                await self._workspace.finish()
            account.set_functions = {str(name): aggregates == "true" for name, aggregates in rows}
        return account.set_functions

    async def _describe(
        self, plan: Plan, outline: Outline, oids: Sequence[int], more: Sequence[Edit] = ()
    ) -> tuple[tuple[int, ...], Columns | None]:
        inputs = [
            each.described(
                bool(each.read and self._mirrors.mirrored_oid(each.read.source.collection))
            )
            for each in plan.inputs
        ]
        text = edited(plan.text, [*inputs, *plan.edits, *more])
        kept = {n for span, n in outline.parameters if not covers(plan.removed, span.start)}
        only_milvus = {n for span, n in outline.parameters if covers(plan.removed, span.start)}
        known = {n: kind.oid for n, kind in plan.milvus_parameters.items() if n in only_milvus}
        wanted = [oid or known.get(number, 0) for number, oid in enumerate(oids, 1)]
        declared = [oid or (0 if n in kept else TEXT.oid) for n, oid in enumerate(wanted, 1)]
        try:
            await show_held(self._context, outline.text)
            with text.map_error_positions():
                found, columns = await (await self._workspace.backend()).describe(
                    text.sql, declared
                )
        finally:
            await self._workspace.finish()
        resolved = (found[n - 1] if n in kept else oid for n, oid in enumerate(wanted, 1))
        return tuple(resolved), columns
