"""Lets concurrent commits to one table of the embedded engine share a sync of its log.

The engine answers a call only when all that the call wrote or saw is on the disk. Under a table's
commit lock that would be one sync after another. So a commit that has company asks for its answers
at once, frees its locks, and only then waits for a sync, before its client hears anything.

The next commit may thus check against rows that are not on the disk yet. Its own rows follow them
in the same log, and it waits for that log even if it fails.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from proxy.catalog.capabilities import Feature
from proxy.commit.steps import WRITE_SECONDS
from proxy.errors import SqlError
from proxy.milvus.protos import new_request
from proxy.milvus.transport import Fault, MilvusError, outcome_unknown, without_syncs
from proxy.milvus.writes.writer import Writer
from proxy.session.state import SessionState
from proxy.session.transaction import Participant


class SharedSync(Participant):
    commit_order = 4  # after the locks

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._table = ""
        self._commits = 0  # the table's, before this one asked for its lock
        self._had_company = False  # in its previous commit
        self._connection: object = None  # to the engine that owes the sync

    def approach(self, writer: Writer | None) -> None:
        """Announce a commit before it waits for its locks, with its writer if it has only that."""
        self._table = ""
        if writer and writer.capabilities.has(Feature.LATER_SYNCS):
            self._table, self._commits = writer.table.name, self._state.commits(writer.table.name)

    @contextmanager
    def put_off(self) -> Iterator[None]:
        """Around the calls under the lock. A commit that is alone saves the call for a sync."""
        table = self._table
        if not (table and (self._had_company or self._state.commits(table) > self._commits)):
            yield
            return
        self._state.transaction.enlist(self)
        try:
            with without_syncs():
                yield
        finally:
            self._connection = self._state.engine.transport.channel.current

    async def commit(self) -> None:
        table, self._table = self._table, ""
        if not table:
            return
        state, transport = self._state, self._state.engine.transport
        request = new_request("GetFlushState", collection_name=table)
        try:
            await transport.call_once("GetFlushState", request, state.database, WRITE_SECONDS)
            if self._connection is None or self._connection is not transport.channel.current:
                raise MilvusError(Fault.UNAVAILABLE, "it was restarted before it had synced")
        except MilvusError as error:
            raise outcome_unknown(error, "a write") from None
        self._had_company = state.commits(table) > self._commits + 1

    async def roll_back(self, mark: int) -> None:
        with suppress(SqlError):
            await self.commit()
