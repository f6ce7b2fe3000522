"""The rows of a bound SELECT. Both routes read through here, which is where EXPLAIN looks on."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from proxy.milvus.requests import Batch, Read
from proxy.search.select import BoundSelect
from proxy.session.context import Context
from proxy.session.prepared import Prepared, Values


class Reading(NamedTuple):
    request: Read
    cut: slice | None = None  # what the proxy keeps of its rows
    input: Any = None  # the input of a relational plan that they are for


class Watcher(Protocol):
    def follow(self, prepared: Prepared) -> Prepared:
        """The router is about to run a plan, in the place of any that it has tried before."""

    def expect(self, inputs: Sequence[Any], readings: Sequence[Reading]) -> None:
        """A relational plan is bound, and nothing of it has been read yet."""

    def read(self, reading: Reading) -> AsyncGenerator[Batch, None]:
        """In the place of `Context.read`."""


WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def read(context: Context, reading: Reading) -> AsyncGenerator[Batch, None]:
    watcher = WATCHER.get()
    return watcher.read(reading) if watcher else context.read(reading.request)


async def read_select(context: Context, bound: BoundSelect) -> AsyncGenerator[Values, None]:
    if request := bound.request:
        async with aclosing(read(context, Reading(request, bound.cut))) as batches:
            async for batch in batches:
                context.nuls.report(
                    request.source.collection, request.source.outputs, batch.columns
                )
                yield bound.project(request, batch)
