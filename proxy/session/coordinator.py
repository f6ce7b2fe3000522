"""Counters that all sessions share, and the brief locks at which they take turns."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from proxy.session.shared_memory import COMMITS, DEFINITIONS, WRITE_TIMES, SharedMemory, cell_for


class WriteTimes:
    """By database and table, the latest write of any worker: Milvus's timestamp for it, and when
    that came by `time.monotonic`. Tables may share an entry, which only makes reads fresher."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory

    def __setitem__(self, table: tuple[str, str], write: tuple[int, float]) -> None:
        own, cell = self._memory.own, cell_for(".".join(table), WRITE_TIMES)
        own[cell + 1] = int(write[1] * 1000)  # first, so that no new timestamp ever seems old
        own[cell] = max(own[cell], write[0])

    def get(self, table: tuple[str, str]) -> tuple[int, float] | None:
        column, cell = self._memory.column, cell_for(".".join(table), WRITE_TIMES)
        if not any(column(cell)):
            return None
        timestamp, when = max(zip(column(cell), column(cell + 1), strict=True))
        return timestamp, when / 1000


class Coordinator:
    def __init__(self, memory: SharedMemory) -> None:
        self.memory = memory
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._definitions = memory.column(DEFINITIONS)
        self.writes = WriteTimes(memory)

    @property
    def definitions(self) -> int:
        """Grows whenever a session has changed a definition."""
        return sum(self._definitions)

    def definitions_changed(self) -> None:
        self.memory.own[DEFINITIONS] += 1

    def commits(self, database: str, table: str) -> int:
        """Grows whenever a session has committed to the table, or to one that shares its cell."""
        return sum(self.memory.column(cell_for(f"{database}.{table}", COMMITS)))

    def committed(self, database: str, table: str) -> None:
        self.memory.own[cell_for(f"{database}.{table}", COMMITS)] += 1

    @asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[None]:
        async with self._locks.setdefault(name, asyncio.Lock()), self.memory.locked(name):
            yield
