"""REPEATABLE READ without a snapshot: a block fails rather than see a table change.

A hybrid search cannot name the moment that it reads at, nor can any read on older servers. So the
first statement to read a table notes its count of commits, and a later one fails if that has
grown. Only this proxy's commits are counted.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from proxy.catalog.schema import Collection
from proxy.milvus.requests import Batch
from proxy.session.locks import Locks
from proxy.session.state import SessionState
from proxy.session.transaction import Participant
from proxy.session.write_log import serialization_error


class RepeatableReads(Participant):
    def __init__(self, state: SessionState, locks: Locks) -> None:
        self._state, self._locks = state, locks
        self.statement = 0  # counts the session's
        # By each name of a table: the statement that first read it, its real name and its commits.
        self._first: dict[str, tuple[int, str, int]] = {}

    @property
    def are_promised(self) -> bool:
        state = self._state
        return (
            state.transaction.in_block
            and state.settings["transaction_isolation"] == "repeatable read"
        )

    async def check(self, table: Collection) -> None:
        """Call this before a read, and again before its rows are used."""
        if not self.are_promised:
            return
        state, real_name = self._state, table.real_name
        state.transaction.enlist(self)
        async with self._locks.between_commits(real_name):  # a commit is counted only at its end
            present = real_name, state.commits(real_name)
        for name in {table.name, real_name}:
            first = self._first.setdefault(name, (self.statement, *present))
            if first[0] != self.statement and first[1:] != present:
                raise serialization_error(table, "the rows")

    async def checked(
        self, table: Collection, batches: AsyncGenerator[Batch, None]
    ) -> AsyncGenerator[Batch, None]:
        """A read's rows. A table's first read never fails, so a dump can run beside writes."""
        async with aclosing(batches):
            await self.check(table)
            is_first = all(
                self._first[e][0] == self.statement for e in (table.name, table.real_name)
            )
            async for batch in batches:
                if not is_first:
                    await self.check(table)
                yield batch
            if not is_first:
                await self.check(table)

    async def commit(self) -> None:
        self._first.clear()

    async def roll_back(self, mark: int) -> None:
        if not mark:
            self._first.clear()
