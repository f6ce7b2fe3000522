"""DECLARE, FETCH and MOVE. A cursor pages through one result, and never runs its query again."""

from collections.abc import Collection, Sequence

from proxy.errors import SqlError, State
from proxy.expressions.bindings import Argument
from proxy.session.context import Context
from proxy.session.portals import Parsed, Portal
from proxy.session.prepared import Formats, Prepared, Result, Scrollable
from proxy.session.session import Session
from sqlparse_ext.statements import Declare, Fetch, Statement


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
