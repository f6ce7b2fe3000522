"""One session's statements: parsing, preparing and running them, whichever protocol asks."""

import time
from collections.abc import Collection, Sequence

from proxy import router
from proxy.errors import ResultTypeChanged, SchemaChanged, SqlError, State
from proxy.search.native import prepare_select
from proxy.server.commands import SESSION_ROUTES
from proxy.server.parsing.lifting import Lifted
from proxy.server.parsing.parser import Parser
from proxy.session.context import Context
from proxy.session.portals import Parsed, Portal, Portals, Statements, over_limit
from proxy.session.prepared import Columns, Formats, Prepared, Result
from proxy.session.tables import Temporaries, may_be_catalog
from proxy.session.transaction import Status
from sqlparse_ext.statements import End, Savepoint, Statement

_TEXT_KEPT = 1024
_REPLANS = 3
_OUTSIDE_TROUBLE = (State.INSUFFICIENT_RESOURCES, State.SYSTEM_ERROR)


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
    def __init__(self, context: Context, parser: Parser) -> None:
        self.context = context
        self.statements = Statements(context.config.limits)
        self.portals = Portals(context.config.limits, context.transaction)
        self.latest = ("", 0.0)  # the start of the latest statement, and when it began
        self.running: list[Portal] = []  # what the statement under way reads from
        self.parse, self.lift = parser.parse, parser.lift

    async def portal_for(self, statement: Statement | Lifted) -> Portal:
        """For a statement of a simple query."""
        if isinstance(statement, Lifted):
            if portal := await self._start_lifted(statement):
                return portal
            [statement] = await self.parse(statement.sql)
        if statement.parameter_count:
            raise SqlError(
                State.UNDEFINED_PARAMETER,
                "the statement has parameters, but no values were bound",
                position=statement.position,
            )
        return Portal(await self.prepare(statement))

    async def _start_lifted(self, lifted: Lifted) -> Portal | None:
        """None if the text is to run as it was written: on another route, or for its own error."""
        context, table = self.context, lifted.select.table
        if (
            not table
            or may_be_catalog(context, table)
            or context.attached(Temporaries).hides(table)
        ):
            return None
        self.check_not_failed(lifted.template)
        self.latest = lifted.text[:_TEXT_KEPT], time.time()
        try:
            prepared = await prepare_select(context, lifted.template, lifted.select, lifted.oids)
            result = await prepared.run(context, lifted.arguments, ())
        except SqlError as error:
            if error.sqlstate in _OUTSIDE_TROUBLE and error.position is None:
                raise
            return None
        return Portal(Parsed(None, prepared), result=result)

    async def prepare(self, statement: Statement, oids: Sequence[int] = ()) -> Parsed:
        self.check_not_failed(statement)
        oids = (*oids, *[0] * (statement.parameter_count - len(oids)))
        if own := SESSION_ROUTES.get(type(statement.command)):
            return Parsed(statement, await own(self, statement, statement.command, oids))
        return Parsed(statement, await router.prepare(self.context, statement, oids))

    async def start(self, portal: Portal) -> Result:
        """Run the portal's statement, unless that has been done."""
        parsed = portal.parsed
        self.check_not_failed(parsed.statement)
        self.running.append(portal)
        if parsed.statement:
            self.latest = parsed.statement.text[:_TEXT_KEPT], time.time()
            if isinstance(command := parsed.statement.command, Savepoint):
                self._check_savepoints(command)
        replans = 0
        while portal.result is None:
            try:
                portal.result = await self._run(portal, parsed.prepared)
            except SchemaChanged:
                if parsed.statement is None or (replans := replans + 1) > _REPLANS:
                    raise
                again = await self.prepare(parsed.statement, parsed.prepared.parameter_oids)
                parsed.prepared = again.prepared
        return portal.result

    async def _run(self, portal: Portal, prepared: Prepared) -> Result:
        if portal.cursor:
            return await prepared.open_cursor(self.context, portal.arguments, portal.cursor)
        # Bind has checked the number of formats, but the table may have changed since.
        if len(portal.formats) not in (0, 1, len(prepared.columns or portal.formats)):
            raise ResultTypeChanged
        return await prepared.run(self.context, portal.arguments, portal.formats)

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
            await self.context.detach_all()


def check_described(parsed: Parsed, columns: Columns | None) -> None:
    """A client reads rows by the last description that it got, however long ago that was."""
    told = parsed.described
    if told is not None and told is not columns and _shape(told) != _shape(columns or ()):
        raise ResultTypeChanged


def _shape(columns: Columns) -> list[tuple[str, int]]:
    return [(each.name, each.type_oid) for each in columns]
