"""What all statements that write have in common."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from proxy.dml.targets import Destination
from proxy.dml.writing import Writing
from proxy.errors import SchemaChanged, SqlError
from proxy.expressions.bindings import Argument, Arguments
from proxy.milvus.writes.rows import Records
from proxy.pgtypes import TEXT, PgType
from proxy.session.context import Context
from proxy.session.prepared import Prepared
from proxy.session.tables import require_partitioned
from sqlparse_ext.statements import Table


class Run:
    def __init__(
        self, context: Context, sent: Sequence[Argument], types: Sequence[PgType | None]
    ) -> None:
        """A parameter without a type here is the companion's to read."""
        self.context, self.sent = context, sent
        self.returned: list[Records] = []
        ours = [each if kind else (None, False) for each, kind in zip(sent, types, strict=True)]
        known = [kind or TEXT for kind in types]
        style, now = context.settings.style, context.transaction.now
        self.bindings = Arguments(ours, known, style, now).bindings()


_Prepared = TypeVar("_Prepared", bound=Prepared)


async def plan_against(
    context: Context, table: Table, plan: Callable[[Destination], Awaitable[_Prepared]]
) -> _Prepared:
    collection, partitions = await require_partitioned(context, table)
    capabilities = await context.engine.capabilities()
    return await plan(Destination(collection, table, partitions, capabilities))


@asynccontextmanager
async def writing_to(
    context: Context, destination: Destination, verb: str
) -> AsyncIterator[Writing]:
    context.require_writable(verb)
    write_buffer, planned = context.write_buffer, destination.collection
    await context.locks.write_to(planned.real_name)
    if await context.collection(planned.name) is not planned:
        raise SchemaChanged(planned.name)
    try:
        write_buffer.target = planned.real_name
        yield Writing(context, destination, *await write_buffer.open(planned))
    except SchemaChanged as change:
        if write_buffer.half_written:  # so the session must not run it again
            raise SqlError(change.sqlstate, change.message, hint=change.hint) from None
        raise
    finally:
        write_buffer.half_written, write_buffer.target = False, None
