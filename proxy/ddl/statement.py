"""What all definitions have in common when they run."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from proxy.errors import SqlError, State
from proxy.expressions.bindings import Argument
from proxy.milvus.writes.admin import Admin
from proxy.session.context import Context
from proxy.session.prepared import Formats, Prepared, Result, Route
from sqlparse_ext.statements import Statement

NOTICE_SECONDS = 2.0

Action = Callable[[Context, Any], Awaitable[None]]


@dataclass
class _Definition(Prepared):
    """A prepared DDL statement. It is planned when it runs, as tables may change until then."""

    verb: str
    action: Action
    command: object
    parameter_oids: tuple[int, ...]

    async def run(
        self, context: Context, arguments: Sequence[Argument], formats: Formats
    ) -> Result:
        context.require_writable(self.verb)
        await self.action(context, self.command)
        return Result(self.verb)


def definition(verb: str, action: Action) -> Route:
    async def prepare(
        context: Context, statement: Statement, command: object, oids: tuple[int, ...]
    ) -> Prepared:
        if statement.parameter_count:
            message = f"{verb} takes no parameters"
            raise SqlError(State.UNDEFINED_PARAMETER, message, position=statement.position)
        return _Definition(verb, action, command, oids)

    return prepare


def skip_or_raise(context: Context, skip: bool, error: SqlError) -> None:
    """IF EXISTS and IF NOT EXISTS turn the error into a notice."""
    if not skip:
        raise error
    context.notice(f"{error.message}, skipping")


@asynccontextmanager
async def administering(
    context: Context, *tables: str, database: str | None = None
) -> AsyncIterator[Admin]:
    """An `Admin` whose progress the client is told, and whose changes all sessions then see."""
    admin = Admin(context.engine, database or context.database)
    reporter = asyncio.create_task(_report(context, admin))
    try:
        yield admin
    finally:
        reporter.cancel()
        for name in tables:
            context.engine.forget(context.database, name)
        context.services.coordinator.definitions_changed()


async def _report(context: Context, admin: Admin) -> None:
    waited = 0.0
    while True:
        pause = max(NOTICE_SECONDS, waited / 4)
        await asyncio.sleep(pause)
        waited += pause
        context.notice(f"{admin.progress} ({waited:.0f} s)")
        await context.client.flush()
