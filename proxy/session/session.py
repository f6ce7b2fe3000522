"""One session's statements: parsing, preparing and running them, whichever protocol asks."""

import time
from collections.abc import Awaitable, Callable, Collection, Sequence

from proxy.errors import ResultTypeChanged, SqlError, State
from proxy.session.context import Context
from proxy.session.portals import Parsed, Portal, Portals, Statements, over_limit
from proxy.session.prepared import Columns, Formats, Prepared, Result
from proxy.session.transaction import Status
from sqlparse_ext.statements import End, Savepoint, Statement

_TEXT_KEPT = 1024


class _BrokenOff(Result):
    """In place of a result whose fetch failed: to go on would skip rows, or feign their end."""

    def __init__(self, result: Result) -> None:
        self.columns = result.columns
        self._result = result

    async def fetch(self, limit: int, formats: Formats) -> Collection[bytes]:
        raise SqlError(
            State.OBJECT_NOT_IN_PREREQUISITE_STATE,
            "portal cannot be run, since an earlier fetch from it failed",
            hint="Close it, and run its query again.",
        )

    async def close(self) -> None:
        await self._result.close()


class Session:
    def __init__(
        self,
        context: Context,
        route: Callable[["Session", Statement, tuple[int, ...]], Awaitable[Prepared]],
        parse: Callable[[str], Awaitable[Sequence[Statement]]],
    ) -> None:
        self.context = context
        self.statements = Statements(context.config.limits)
        self.portals = Portals(context.config.limits, context.transaction)
        self.latest = ("", 0.0)  # the start of the latest statement, and when it began
        self.running: list[Portal] = []  # what the statement under way reads from
        self.parse, self._route = parse, route
        context.open_cursors = self.portals.cursors

    def note_start(self, text: str) -> None:
        self.latest, self.context.query = (text[:_TEXT_KEPT], time.time()), text

    async def prepare(self, statement: Statement, oids: Sequence[int] = ()) -> Parsed:
        self.check_not_failed(statement)
        oids = (*oids, *[0] * (statement.parameter_count - len(oids)))
        return Parsed(statement, await self._route(self, statement, oids))

    async def start(self, portal: Portal) -> Result:
        """Run the portal's statement, unless that has been done."""
        parsed = portal.parsed
        self.check_not_failed(parsed.statement)
        self.running.append(portal)
        if parsed.statement:
            self.note_start(parsed.statement.text)
            if isinstance(command := parsed.statement.command, Savepoint):
                self._check_savepoints(command)
        if portal.result is None:
            context, prepared = self.context, parsed.prepared
            context.nuls.reset()
            if portal.cursor:
                portal.result = await prepared.open_cursor(context, portal.arguments, portal.cursor)
            else:
                portal.result = await prepared.run(context, portal.arguments, portal.formats)
        return portal.result

    def _check_savepoints(self, command: Savepoint) -> None:
        limit = self.context.config.limits.savepoints
        if command.action == "define" and len(self.context.transaction.savepoints) >= limit:
            raise over_limit(f"{limit} savepoints", "savepoints")

    def check_not_failed(self, statement: Statement | None) -> None:
        if self.context.transaction.status is not Status.FAILED or statement is None:
            return
        match statement.command:
            case End() | Savepoint(action="rollback"):
                return
        raise SqlError(
            State.IN_FAILED_SQL_TRANSACTION,
            "current transaction is aborted, commands ignored until end of transaction block",
        )

    async def fail(self) -> None:
        while self.running:
            portal = self.running.pop()
            if portal.result and not isinstance(portal.result, _BrokenOff):
                portal.result = _BrokenOff(portal.result)
        await self.context.transaction.fail()

    async def close(self) -> None:
        try:
            await self.portals.clear()
            await self.context.transaction.roll_back()
        finally:
            self.context.workspace.close()


def check_described(parsed: Parsed, columns: Columns | None) -> None:
    """A client reads rows by the last description that it got, however long ago that was."""
    told = parsed.described
    if told is not None and told is not columns and _shape(told) != _shape(columns or ()):
        raise ResultTypeChanged


def _shape(columns: Columns) -> list[tuple[str, int]]:
    return [(each.name, each.type_oid) for each in columns]
