"""Statements about the session itself. The proxy answers them without asking Milvus."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from proxy.catalog.schema import identifier
from proxy.companion import read_rows
from proxy.companion.quoting import literal
from proxy.errors import NotNative, SqlError, State
from proxy.expressions import plan_value
from proxy.expressions.bindings import Argument, Bindings, ParameterTypes
from proxy.pgtypes import TEXT, array_of, by_name, by_oid, can_cast, cast
from proxy.session.context import Context
from proxy.session.mirrors import ask
from proxy.session.prepared import Columns, Formats, Prepared, Result, Rows, Scrollable, Values
from proxy.session.session import Parsed, Portal, Session
from proxy.session.settings import PARAMETERS, is_own
from proxy.session.transaction import Status
from proxy.wire.backend import ResultColumn
from sqlparse_ext import statements as sql
from sqlparse_ext.expressions import Expression, TypeName
from sqlparse_ext.statements import Declare, Execute, Fetch, Prepare, Statement

_AS_TEXT = "SELECT ({})::pg_catalog.text"
Action = Callable[[Session, Any], Awaitable[str]]  # gives the command tag
Route = Callable[[Session, sql.Statement, Any, tuple[int, ...]], Awaitable[Prepared]]


class Declaring(Prepared):
    def __init__(self, session: Session, command: Declare, query: Parsed) -> None:
        self.parameter_oids = query.prepared.parameter_oids
        self._session = session
        self._command = command

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        command = self._command
        if not (command.hold or context.transaction.in_block):
            raise SqlError(
                State.NO_ACTIVE_SQL_TRANSACTION,
                "DECLARE CURSOR can only be used in transaction blocks",
            )
        query = await self._session.prepare(command.statement, self.parameter_oids)
        cursor = Portal(query, arguments, (command.binary,), cursor=command)
        cursor.listing = {
            "name": command.name,
            "statement": context.query,
            "is_holdable": command.hold,
            "is_binary": command.binary,
            "is_scrollable": command.scroll,
            "creation_time": context.transaction.statement_time,
        }
        await self._session.portals.add(command.name, cursor)
        await self._session.start(cursor)
        return Result("DECLARE CURSOR")


class Fetching(Prepared):
    def __init__(self, session: Session, command: Fetch, oids: tuple[int, ...]) -> None:
        self.parameter_oids = oids
        self._session = session
        self._command = command
        if not command.move:
            self.columns = session.portals[command.name].columns

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        command, cursor = self._command, self._session.portals[self._command.name]
        source = await self._session.start(cursor)
        if isinstance(source, Scrollable):
            result = await source.step(command, formats or cursor.formats)
        else:
            result = await _step_forward(cursor, source, command)
        result.formats = cursor.formats
        return result


class _Page(Result):
    def __init__(self, cursor: Portal, source: Result, size: int | None) -> None:
        super().__init__("FETCH {}")
        self.columns = source.columns
        self._cursor = cursor
        self._source = source
        self._left = size  # None for all

    async def fetch(self, limit: int, formats: Formats) -> Collection[bytes]:
        if self._left == 0:
            return []
        limit = min(filter(None, (limit, self._left)), default=0)
        rows = await self._source.fetch(limit, formats)
        self._cursor.row += len(rows)
        if self._left:
            self._left -= len(rows)
        return rows

    async def skip(self) -> int:
        count = 0
        while rows := await self.fetch(0, (True,)):
            count += len(rows)
        return count


async def prepare_declare(
    session: Session, statement: Statement, command: Declare, oids: tuple[int, ...]
) -> Prepared:
    return Declaring(session, command, await session.prepare(command.statement, oids))


async def prepare_fetch(
    session: Session, statement: Statement, command: Fetch, oids: tuple[int, ...]
) -> Prepared:
    return Fetching(session, command, oids)


async def _step_forward(cursor: Portal, source: Result, command: Fetch) -> Result:
    count = command.count
    if count is not None and command.direction == "absolute":
        count -= cursor.row
    if command.direction == "backward" or (count is not None and count <= 0):
        raise SqlError(
            State.OBJECT_NOT_IN_PREREQUISITE_STATE,
            "cursor can only scan forward",
            hint="Declare it with SCROLL option to enable backward scan.",
        )
    if count and command.direction != "forward":
        await _Page(cursor, source, count - 1).skip()
        count = 1
    page = _Page(cursor, source, count)
    return Result(f"MOVE {await page.skip()}") if command.move else page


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


class _Acting(Prepared):
    def __init__(self, session: Session, command: sql.Command, oids: tuple[int, ...]) -> None:
        self.parameter_oids = oids
        self._session = session
        self._command = command

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        return Result(await _ACTIONS[type(self._command)](self._session, self._command))


class _Showing(Prepared):
    def __init__(self, name: str, oids: tuple[int, ...]) -> None:
        self.parameter_oids = oids
        self._name = name
        titles = ("name", "setting", "description") if name == "all" else (_title(name),)
        self.columns: Columns = tuple(ResultColumn(title, TEXT.oid) for title in titles)

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        values: Values
        if self._name == "all":
            names = [_title(key) for key in sorted(PARAMETERS)]
            values = [names, [context.settings[name] for name in names], [""] * len(names)]
        elif _knows(context, self._name):
            values = [[context.settings[self._name]]]
        else:
            values = [[await ask(context, f"pg_catalog.current_setting({literal(self._name)})")]]
        return Rows(context, self.columns, [TEXT] * len(values), values, tag="SHOW")


async def _prepare_action(
    session: Session, statement: sql.Statement, command: sql.Command, oids: tuple[int, ...]
) -> Prepared:
    return _Acting(session, command, oids)


async def _prepare_show(
    session: Session, statement: sql.Statement, command: sql.Show, oids: tuple[int, ...]
) -> Prepared:
    return _Showing(command.name, oids)


def _title(name: str) -> str:
    return PARAMETERS[name].name if name in PARAMETERS else name


def _knows(context: Context, name: str) -> bool:
    return is_own(name) or bool(context.services.companion.unavailable)


async def _set(session: Session, command: sql.Set) -> str:
    for name, values in command.assignments:
        text = None if values is None else ", ".join(values)
        if text is not None and not _knows(session.context, name):
            trial = f"pg_catalog.set_config({literal(name)}, {literal(text)}, true)"
            text = await ask(session.context, trial)
        _assign(session.context, name, text, local=command.local)
    return command.tag


def _assign(context: Context, name: str, text: str | None, *, local: bool = False) -> None:
    context.settings.set(name, text, local=local)
    if name.endswith("transaction_isolation") and context.settings[name] == "repeatable read":
        _warn(
            context, State.WARNING, "Milvus has no snapshots: each statement sees the latest data"
        )


async def _reset_all(session: Session, command: sql.ResetAll) -> str:
    session.context.settings.reset_all()
    return "RESET"


async def _begin(session: Session, command: sql.Begin) -> str:
    context = session.context
    if context.transaction.in_block:
        _warn(context, State.ACTIVE_SQL_TRANSACTION, "there is already a transaction in progress")
    for name, text in command.settings:
        _assign(context, name, text)
    context.transaction.begin()
    return command.tag


async def _end(session: Session, command: sql.End) -> str:
    context, transaction = session.context, session.context.transaction
    if command.chain:
        _require_block(context, "AND CHAIN")
    elif not transaction.in_block:
        _warn(context, State.NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress")
    modes = context.settings.transaction_modes() if command.chain else {}
    commit = command.commit and transaction.status is not Status.FAILED
    await (transaction.commit() if commit else transaction.roll_back())
    if command.chain:
        await _begin(session, sql.Begin(tuple(modes.items()), "BEGIN"))
    return "COMMIT" if commit else "ROLLBACK"


async def _savepoint(session: Session, command: sql.Savepoint) -> str:
    tag = {"define": "SAVEPOINT", "release": "RELEASE", "rollback": "ROLLBACK"}[command.action]
    _require_block(session.context, "a savepoint")
    transaction = session.context.transaction
    if command.action == "define":
        transaction.define_savepoint(command.name)
    elif command.action == "release":
        transaction.release_savepoint(command.name)
    else:
        await transaction.roll_back_to(command.name)
    return tag


async def _discard(session: Session, command: sql.Discard) -> str:
    context = session.context
    if command.target == "ALL":
        if context.transaction.in_block:
            raise SqlError(
                State.ACTIVE_SQL_TRANSACTION, "DISCARD ALL cannot run inside a transaction block"
            )
        await session.portals.clear()
        await context.transaction.commit()
        context.workspace.close()
        session.statements.clear()
        context.settings.reset_all()
    elif command.target == "TEMP":
        await context.workspace.discard_temporaries()
    return f"DISCARD {command.target}"


async def _deallocate(session: Session, command: sql.Deallocate) -> str:
    if command.name is None:
        session.statements.clear()
        return "DEALLOCATE ALL"
    session.statements.remove(command.name)
    return "DEALLOCATE"


async def _close(session: Session, command: sql.Close) -> str:
    if command.name is None:
        await session.portals.clear()
        return "CLOSE CURSOR ALL"
    await session.portals.remove(command.name)
    return "CLOSE CURSOR"


async def _unlisten(session: Session, command: sql.Unlisten) -> str:
    return "UNLISTEN"  # nobody can be listening, as there is no LISTEN


def _require_block(context: Context, what: str) -> None:
    if not context.transaction.in_block:
        raise SqlError(
            State.NO_ACTIVE_SQL_TRANSACTION, f"{what} can only be used in transaction blocks"
        )


def _warn(context: Context, state: State, message: str) -> None:
    context.report(SqlError(state, message))


_ACTIONS: dict[type[sql.Command], Action] = {
    sql.Set: _set,
    sql.ResetAll: _reset_all,
    sql.Begin: _begin,
    sql.End: _end,
    sql.Savepoint: _savepoint,
    sql.Discard: _discard,
    sql.Deallocate: _deallocate,
    sql.Close: _close,
    sql.Unlisten: _unlisten,
}
SESSION_ROUTES: dict[type[sql.Command], Route] = {
    **dict.fromkeys(_ACTIONS, _prepare_action),
    sql.Show: _prepare_show,
    sql.Declare: prepare_declare,
    sql.Fetch: prepare_fetch,
    sql.Prepare: prepare_prepare,
    sql.Execute: prepare_execute,
}
