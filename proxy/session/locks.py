"""The locks that a transaction keeps until it ends, among the sessions of all workers of a proxy.

A table has two locks with a shared and an exclusive mode: "writers", which DDL takes exclusively,
and "changers", which a transaction takes exclusively once it has too many row locks. Each has a
gate. A shared holder only passes through it. An exclusive holder keeps the gate, and waits until
the shared holders are gone. Waiters post what they want in shared memory, to find deadlocks.

A commit has each of its tables to itself, by a third lock. Other proxies know nothing of all these,
so whoever takes one that they must respect holds the table's lease as well.
"""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from proxy.commit.leases import Hold, lease_lost, table_subject
from proxy.errors import SqlError, State
from proxy.milvus import freshness
from proxy.milvus.engine import Engine
from proxy.session.settings import milliseconds
from proxy.session.shared_memory import Coordinator
from proxy.session.state import SessionState
from proxy.session.transaction import Participant

ROW_LOCKS = 256  # in one table; past that, a transaction locks all its rows
_KEEP_SECONDS = 300.0  # a table's lease, after its last use
_DEADLOCK_CHECK_SECONDS = 0.25
_NUMBER_BITS = 31  # two numbers fit in a cell of shared memory

_Lock = AbstractAsyncContextManager[None]


class Locks(Participant):
    commit_order = 3

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._held: dict[str, tuple[int, _Lock]] = {}  # with the mark under which it was taken
        self._leases: dict[str, tuple[int, Hold]] = {}  # by subject, and likewise
        self._rows: dict[str, set[str]] = defaultdict(set)
        self.unguarded: set[str] = set()  # tables whose further rows only COMMIT checks

    async def write_to(self, table: str) -> None:
        await self._lock_shared(self._name(table, "writers"))

    async def keep_writers_out(self, table: str) -> bool:
        """Lock a table for DDL. True if this transaction did not have the lock yet."""
        is_new = await self._lock_exclusive(self._name(table, "writers"))
        await self._lease_table(table, is_firm=True)
        return is_new

    async def commit_to(self, tables: Iterable[str]) -> dict[str, Hold | None]:
        """Keep every other commit off these tables. Gives the lease of each, if it needs one."""
        for subject, (_, hold) in self._leases.items():
            if hold.is_firm and not hold.is_valid:
                raise lease_lost(subject)
        holds = {each: await self._lease_table(each, is_firm=True) for each in sorted(tables)}
        for name in (self._name(each, "commit") for each in holds):
            if name not in self._held:
                await self._take(name, self._state.services.coordinator.exclusive(name), 0)
        return holds

    @asynccontextmanager
    async def between_commits(self, table: str) -> AsyncIterator[None]:
        """A brief lock, under which no other session of this proxy commits to the table."""
        if (name := self._name(table, "commit")) in self._held:
            yield
            return
        await self._take(name, self._state.services.coordinator.exclusive(name), 0)
        try:
            yield
        finally:
            await self._release([name])

    async def change_rows(self, table: str, keys: Iterable[Any]) -> bool:
        """Lock rows for UPDATE or DELETE. True if any of the locks is new."""
        group, rows = self._name(table, "changers"), self._rows[table]
        earlier = self._leases.get(table_subject(table), (0, None))[1]
        is_new = await self._lease_table(table, is_firm=False) is not earlier
        if f"{group}/gate" in self._held or table in self.unguarded:
            return is_new
        wanted = {self._name(table, f"row {key}") for key in keys} - rows
        if len(rows) + len(wanted) > ROW_LOCKS:
            return await self._change_all_rows(table, group)
        for name in sorted(wanted):
            await self._lock_shared(group)
            await self._take(name, self._state.services.coordinator.exclusive(name))
            rows.add(name)
        return is_new or bool(wanted)

    async def commit(self) -> None:
        await self.roll_back(0)

    async def roll_back(self, mark: int) -> None:
        await self._release([name for name, (taken, _) in self._held.items() if taken >= mark])
        for subject in [each for each, (taken, _) in self._leases.items() if taken >= mark]:
            self._leases.pop(subject)[1].release()
        self.unguarded.clear()
        if not mark:
            self._rows.clear()
        for rows in self._rows.values():
            rows.intersection_update(self._held)

    abandon = roll_back

    def _name(self, table: str, part: str) -> str:
        return f"{self._state.database}/{table}/{part}"

    async def _lease_table(self, table: str, *, is_firm: bool) -> Hold | None:
        state, subject = self._state, table_subject(table)
        if (leases := state.leases) is None:
            return None
        mark, hold = self._leases.get(subject, (state.transaction.mark, None))
        if hold is None or not (hold.is_valid or hold.is_firm):
            state.transaction.enlist(self)
            firm = [name for name, (_, each) in self._leases.items() if each.is_firm]
            taken = partial(
                _catch_up, state.engine, state.services.coordinator, state.database, table
            )
            async with self._waiting(subject):
                hold = await leases.hold(
                    subject,
                    is_firm=is_firm,
                    holding=firm,
                    keep_seconds=_KEEP_SECONDS,
                    on_taken=taken,
                )
            self._leases[subject] = mark, hold
        hold.is_firm |= is_firm
        return hold

    async def _change_all_rows(self, table: str, group: str) -> bool:
        try:
            return await self._lock_exclusive(group)
        except SqlError as error:
            if error.sqlstate != State.DEADLOCK_DETECTED:
                raise
        # Two that outgrow their row locks wait for each other, though their rows may all differ.
        await self._release(self._held.keys() & {f"{group}/gate"})
        self.unguarded.add(table)
        return True

    async def _lock_shared(self, group: str) -> None:
        coordinator, gate = self._state.services.coordinator, f"{group}/gate"
        if group not in self._held and gate not in self._held:
            await self._take(gate, coordinator.exclusive(gate))
            await self._take(group, coordinator.memory.joined(group))
            await self._release([gate])

    async def _lock_exclusive(self, group: str) -> bool:
        coordinator, gate = self._state.services.coordinator, f"{group}/gate"
        if gate in self._held:
            return False
        await self._take(gate, coordinator.exclusive(gate))
        async with self._waiting(group):
            await coordinator.memory.others_gone(group, is_member=group in self._held)
        return True

    async def _take(self, name: str, lock: _Lock, timeout: float | None = None) -> None:
        transaction = self._state.transaction
        transaction.enlist(self)
        async with self._waiting(name, timeout):
            await lock.__aenter__()
            self._held[name] = transaction.mark, lock

    async def _release(self, names: Iterable[str]) -> None:
        for name in names:
            await self._held.pop(name)[1].__aexit__(None, None, None)

    @asynccontextmanager
    async def _waiting(self, name: str, timeout: float | None = None) -> AsyncIterator[None]:
        """Wait under lock_timeout, or this one, where 0 is none.

        Posts the wanted lock, and those of ours that others want.
        """
        memory, loop = self._state.services.coordinator.memory, asyncio.get_running_loop()
        wanted, posted, is_deadlocked = _number(name), list[int](), False
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer, posted, is_deadlocked
            memory.withdraw(posted)
            waits = {divmod(each, 1 << _NUMBER_BITS) for each in memory.waits()}
            contested = {want for want, _ in waits}.intersection(map(_number, self._held))
            if _leads_to(contested, wanted, waits) and not limit.expired():
                posted, is_deadlocked = [], True
                limit.reschedule(loop.time())
            else:
                posted = memory.post([wanted << _NUMBER_BITS | each for each in (0, *contested)])
                timer = loop.call_later(_DEADLOCK_CHECK_SECONDS, look)

        if timeout is None:
            timeout = milliseconds(self._state.settings["lock_timeout"]) / 1000
        limit = asyncio.timeout(timeout or None)
        timer = loop.call_later(_DEADLOCK_CHECK_SECONDS, look)
        try:
            async with limit:
                yield
        except TimeoutError:
            if is_deadlocked:
                hint = "Run the transaction again."
                raise SqlError(State.DEADLOCK_DETECTED, "deadlock detected", hint=hint) from None
            message = "canceling statement due to lock timeout"
            raise SqlError(State.LOCK_NOT_AVAILABLE, message) from None
        finally:
            timer.cancel()
            memory.withdraw(posted)


def _catch_up(
    engine: Engine, coordinator: Coordinator, database: str, table: str, timestamp: int
) -> None:
    """Once a lease has come, nothing that was read or cached of its table before counts."""
    freshness.record_write(database, table, timestamp)
    engine.forget(database, table)
    coordinator.committed(database, table)


def _number(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1 or 1


def _leads_to(own: Container[int], wanted: int, waits: set[tuple[int, int]]) -> bool:
    """Whether the holders of a lock wait for one of ours, or for others who do."""
    reached: set[int] = set()
    newest = {wanted}
    while newest := {want for want, held in waits if held in newest} - reached:
        reached |= newest
    return any(each in own for each in reached)
