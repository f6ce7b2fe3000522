"""The rows of a bound SELECT. Both routes read through here, which is where EXPLAIN looks on."""

from collections.abc import AsyncGenerator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from proxy.expressions.bindings import Argument
from proxy.milvus.requests import Batch, Read
from proxy.search.recheck import RecheckedRead, Rechecker, needs_recheck
from proxy.session.context import Context
from proxy.session.prepared import Prepared


class Reading(NamedTuple):
    request: Read
    cut: slice | None = None  # what the proxy keeps of its rows
    input: Any = None  # the input of a relational plan that they are for
    rechecker: Rechecker | None = None  # if its conditions may leave rows in doubt
    arguments: Sequence[Argument] = ()  # for the rechecker

    def rechecked(self, context: Context) -> RecheckedRead | None:
        """None if Milvus decides every row."""
        if self.rechecker and needs_recheck(self.request):
            return RecheckedRead(context, self.request, self.rechecker, self.arguments)
        return None


class Watcher(Protocol):
    def follow(self, prepared: Prepared) -> None:
        """The router is about to run a plan, in the place of any that it has tried before."""

    def expect(self, inputs: Sequence[Any], readings: Sequence[Reading]) -> None:
        """A relational plan is bound, and nothing of it has been read yet."""

    def read(self, reading: Reading) -> AsyncGenerator[Batch, None]:
        """In the place of `Context.read`."""


WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def read(context: Context, reading: Reading) -> AsyncGenerator[Batch, None]:
    if watcher := WATCHER.get():
        return watcher.read(reading)
    rechecked = reading.rechecked(context)
    return rechecked.batches() if rechecked else context.read(reading.request)
