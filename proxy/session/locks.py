"""The locks that a transaction keeps until it ends, among the sessions of all workers of a proxy.

A table has two locks with a shared and an exclusive mode: "writers", which DDL takes exclusively,
and "changers", which a transaction takes exclusively once it has too many row locks. Each has a
gate. A shared holder only passes through it. An exclusive holder keeps the gate, and waits until
the shared holders are gone. Waiters post what they want in shared memory, to find deadlocks.
"""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from proxy.errors import SqlError, State
from proxy.session.settings import milliseconds
from proxy.session.state import SessionState
from proxy.session.transaction import Participant

ROW_LOCKS = 256  # in one table; past that, a transaction locks all its rows
_DEADLOCK_CHECK_SECONDS = 0.25
_NUMBER_BITS = 31  # two numbers fit in a cell of shared memory

_Lock = AbstractAsyncContextManager[None]


class Locks(Participant):
    commit_order = 3

    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._held: dict[str, tuple[int, _Lock]] = {}  # with the mark under which it was taken
        self._rows: dict[str, set[str]] = defaultdict(set)
        self.unguarded: set[str] = set()  # tables whose further rows only COMMIT checks

    async def write_to(self, table: str) -> None:
        await self._lock_shared(self._name(table, "writers"))

    async def keep_writers_out(self, table: str) -> bool:
        """Lock a table for DDL. True if this transaction did not have the lock yet."""
        return await self._lock_exclusive(self._name(table, "writers"))

    async def change_rows(self, table: str, keys: Iterable[Any]) -> bool:
        """Lock rows for UPDATE or DELETE. True if any of the locks is new."""
        group, rows = self._name(table, "changers"), self._rows[table]
        if f"{group}/gate" in self._held or table in self.unguarded:
            return False
        wanted = {self._name(table, f"row {key}") for key in keys} - rows
        if len(rows) + len(wanted) > ROW_LOCKS:
            return await self._change_all_rows(table, group)
        for name in sorted(wanted):
            await self._lock_shared(group)
            await self._take(name, self._state.services.coordinator.exclusive(name))
            rows.add(name)
        return bool(wanted)

    async def commit(self) -> None:
        await self.roll_back(0)

    async def roll_back(self, mark: int) -> None:
        await self._release([name for name, (taken, _) in self._held.items() if taken >= mark])
        self.unguarded.clear()
        if not mark:
            self._rows.clear()
        for rows in self._rows.values():
            rows.intersection_update(self._held)

    abandon = roll_back

    def _name(self, table: str, part: str) -> str:
        return f"{self._state.database}/{table}/{part}"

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

    async def _take(self, name: str, lock: _Lock) -> None:
        transaction = self._state.transaction
        transaction.enlist(self)
        async with self._waiting(name):
            await lock.__aenter__()
            self._held[name] = transaction.mark, lock

    async def _release(self, names: Iterable[str]) -> None:
        for name in names:
            await self._held.pop(name)[1].__aexit__(None, None, None)

    @asynccontextmanager
    async def _waiting(self, name: str) -> AsyncIterator[None]:
        """Wait under lock_timeout. Posts the wanted lock, and those of ours that others want."""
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

        limit = asyncio.timeout(milliseconds(self._state.settings["lock_timeout"]) / 1000 or None)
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


def _number(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1 or 1


def _leads_to(own: Container[int], wanted: int, waits: set[tuple[int, int]]) -> bool:
    """Whether the holders of a lock wait for one of ours, or for others who do."""
    reached: set[int] = set()
    newest = {wanted}
    while newest := {want for want, held in waits if held in newest} - reached:
        reached |= newest
    return any(each in own for each in reached)
