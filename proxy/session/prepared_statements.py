"""PREPARE and EXECUTE. They share their names with the protocol's prepared statements."""

from collections.abc import Sequence
from contextlib import suppress

from proxy.catalog.schema import identifier
from proxy.companion import read_rows
from proxy.companion.quoting import literal
from proxy.errors import NotNative, SqlError, State
from proxy.expressions import plan_value
from proxy.expressions.bindings import Argument, Bindings, ParameterTypes
from proxy.pgtypes import array_of, by_name, by_oid, can_cast, cast
from proxy.session.context import Context
from proxy.session.mirrors import ask
from proxy.session.portals import Portal
from proxy.session.prepared import Formats, Prepared, Result
from proxy.session.session import Session
from sqlparse_ext.expressions import Expression, TypeName
from sqlparse_ext.statements import Execute, Prepare, Statement

_AS_TEXT = "SELECT ({})::pg_catalog.text"


class Preparing(Prepared):
    def __init__(self, session: Session, command: Prepare) -> None:
        self._session = session
        self._command = command

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        command = self._command
        oids = [await _oid(context, each) for each in command.types]
        parsed = await self._session.prepare(command.statement, oids)
        self._session.statements.add(command.name, parsed)
        return Result("PREPARE")


class Executing(Prepared):
    def __init__(self, session: Session, statement: Statement, command: Execute) -> None:
        self._statement = statement
        self.columns = session.statements[command.name].prepared.columns
        self._session = session
        self._command = command

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        name, given = self._command.name, self._command.arguments
        parsed = self._session.statements[name]
        oids = parsed.prepared.parameter_oids
        if len(given) != len(oids):
            raise SqlError(
                State.SYNTAX_ERROR,
                f'wrong number of parameters for prepared statement "{name}"',
                detail=f"Expected {len(oids)} parameters but got {len(given)}.",
            )
        values = [await self._argument(context, place, oid) for place, oid in enumerate(oids)]
        try:
            return await self._session.start(Portal(parsed, values, formats))
        except SqlError as error:
            error.position = None  # it is a place in the text of the PREPARE
            raise

    async def _argument(self, context: Context, place: int, oid: int) -> Argument:
        with suppress(NotNative):
            return _computed(context, self._command.arguments[place], oid)
        start, end = (each - self._statement.position for each in self._command.spans[place])
        try:
            [query] = await self._session.parse(_AS_TEXT.format(self._statement.text[start:end]))
            result = await self._session.start(Portal(await self._session.prepare(query)))
            [[text]] = read_rows(b"".join(await result.fetch(0, ())))
            await result.close()
        except SqlError as error:
            if error.position is not None:
                error.position += self._statement.position + start - _AS_TEXT.index("{")
            raise
        return text, False


async def prepare_prepare(
    session: Session, statement: Statement, command: Prepare, oids: tuple[int, ...]
) -> Prepared:
    return Preparing(session, command)


async def prepare_execute(
    session: Session, statement: Statement, command: Execute, oids: tuple[int, ...]
) -> Prepared:
    if statement.parameter_count:
        raise SqlError(State.UNDEFINED_PARAMETER, "EXECUTE takes values, not parameters")
    return Executing(session, statement, command)


async def _oid(context: Context, name: TypeName) -> int:
    if kind := by_name(name.name):
        return (array_of(kind) if name.is_array else kind).oid
    written = literal(identifier(name.name) + "[]" * name.is_array)
    return int(str(await ask(context, f"{written}::pg_catalog.regtype::pg_catalog.oid")))


def _computed(context: Context, expression: Expression, oid: int) -> Argument:
    style, wanted = context.settings.style, by_oid(oid)
    planned = plan_value(expression, ParameterTypes(), wanted)
    value, kind = planned.evaluate(Bindings((), style, context.transaction.now)), planned.type
    if value is None:
        return None, False
    if wanted and can_cast(kind, wanted):
        return wanted.output(cast(value, kind, wanted, style), style), False
    return kind.output(value, style), False
