"""The counters and locks that all sessions of one proxy share, across its processes.

The memory is a file without a name, so nothing is left of it however the proxy ends. It has a row
of 64-bit cells for each worker. A worker writes only its own row, and anyone reads a column, so no
count needs a lock. Locks are POSIX locks on bytes of that file.
"""

import asyncio
import fcntl
import mmap
import os
import tempfile
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from hashlib import blake2b
from typing import Self
from weakref import WeakValueDictionary

DEFINITIONS, CONNECTIONS, SESSIONS_BEGUN, JOURNALS, EARLY_SENDS = range(5)
METRICS = range(8, 256)
WRITE_TIMES = range(256, 1280, 2)  # a timestamp, and then when it came
FAILURES = range(1280, 17_664, 2)  # a count, and then the time of the latest
COMMITS = range(17_664, 25_856)  # by table
_POST = range(25_856, 34_048)  # a checksum with a length, and then that many bytes
_ROW = _POST.stop
_CELL_BYTES = 8
LOCK_POLL_SECONDS = 0.002


class SharedMemory:
    def __init__(self, descriptor: int, worker: int = 0) -> None:
        self.descriptor = descriptor
        self.worker = worker
        self._cells = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self.workers = len(self._cells) // _ROW
        self.own = self.row(worker)
        self.post(b"")  # a worker may have died in this place

    @classmethod
    def create(cls, workers: int) -> Self:
        with tempfile.TemporaryFile() as file:
            file.write(bytes(workers * _ROW * _CELL_BYTES))  # now, before the disk can be full
            file.flush()
            return cls(os.dup(file.fileno()))

    def row(self, worker: int) -> memoryview:
        return self._cells[worker * _ROW : (worker + 1) * _ROW]

    def column(self, cell: int) -> memoryview:
        return self._cells[cell::_ROW]

    @asynccontextmanager
    async def locked(self, name: str) -> AsyncIterator[None]:
        """An exclusive lock among processes, not among tasks. It is freed if its holder dies."""
        turnstile = 2 * number_of(name)
        # Who waits holds the turnstile, so a busy worker cannot take the lock again and again.
        await self._lock(turnstile)
        try:
            await self._lock(turnstile + 1)
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, turnstile)
        try:
            yield
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, turnstile + 1)

    def try_lock(self, kind: int, byte: int, length: int = 1) -> bool:
        """Lock or unlock bytes for this process, unless that would have to wait."""
        try:
            flags = kind if kind == fcntl.LOCK_UN else kind | fcntl.LOCK_NB
            fcntl.lockf(self.descriptor, flags, length, byte)
        except BlockingIOError:
            return False
        return True

    def post(self, data: bytes) -> bool:
        """Show bytes to all workers, in the place of the last. False if they do not fit."""
        space = self.own[_POST.start + 1 : _POST.stop].cast("B")
        if len(data) > len(space):
            return False
        space[: len(data)] = data
        self.own[_POST.start] = len(data) << 32 | zlib.crc32(data)
        return True

    def posted(self, worker: int) -> bytes | None:
        """What a worker has posted. None while it is replacing that."""
        start = worker * _ROW + _POST.start
        length, checksum = divmod(self._cells[start], 1 << 32)
        data = bytes(self._cells[start + 1 :].cast("B")[:length]) if length else b""
        return data if zlib.crc32(data) == checksum else None

    async def _lock(self, byte: int) -> None:
        while not self.try_lock(fcntl.LOCK_EX, byte):
            await asyncio.sleep(LOCK_POLL_SECONDS)


def cell_for(name: str, region: range) -> int:
    """A name's cell, by a hash that is the same in every process. Names may share one."""
    return region[number_of(name) % len(region)]


@lru_cache(1024)
def number_of(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=7).digest())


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
        self._journals = memory.column(JOURNALS)
        self._early_sends = memory.column(EARLY_SENDS)
        self.writes = WriteTimes(memory)

    @property
    def definitions(self) -> int:
        """Grows whenever a session has changed a definition."""
        return sum(self._definitions)

    def definitions_changed(self) -> None:
        self.memory.own[DEFINITIONS] += 1

    @property
    def journals(self) -> int:
        """Grows whenever a commit has been found unfinished, or has been finished after all."""
        return sum(self._journals)

    def journals_changed(self) -> None:
        self.memory.own[JOURNALS] += 1

    @property
    def has_early_sends(self) -> bool:
        """Whether Milvus may have changes of a transaction that can still be rolled back."""
        return any(self._early_sends)

    def count_early_sends(self, change: int) -> None:
        self.memory.own[EARLY_SENDS] += change

    def commits(self, database: str, table: str) -> int:
        """Grows whenever a session has committed to the table, or to one that shares its cell."""
        return sum(self.memory.column(cell_for(f"{database}.{table}", COMMITS)))

    def committed(self, database: str, table: str) -> None:
        self.memory.own[cell_for(f"{database}.{table}", COMMITS)] += 1

    @asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[None]:
        async with self._locks.setdefault(name, asyncio.Lock()), self.memory.locked(name):
            yield
