"""Lets each connection of the proxy read what any of them has written.

Under Bounded consistency a server may answer from a state some seconds old. After a write, reads
of that collection name a timestamp that the server must have caught up with.
"""

import time
from typing import Protocol

from proxy.catalog.schema import Collection

ANY_TABLE = ""  # in the place of a name: all of a database

_BOUNDED_LAG_SECONDS = 5.0  # Milvus's common.gracefulTime
_REMEMBERED_SECONDS = 60.0
_TICKS_PER_SECOND = 1000 << 18


class WriteTimes(Protocol):
    """By database and table: Milvus's timestamp for the latest write, and when we got it."""

    def __setitem__(self, table: tuple[str, str], write: tuple[int, float], /) -> None: ...

    def get(self, table: tuple[str, str], /) -> tuple[int, float] | None: ...


_latest: WriteTimes = {}


def share(times: WriteTimes) -> None:
    """Keep the times where all workers of the proxy see them."""
    global _latest
    _latest = times


def record_write(database: str, table: str, timestamp: int) -> None:
    _latest[database, table] = timestamp, time.monotonic()


def carry_over(database: str, table: str, new_name: str) -> None:
    if write := _latest.get((database, table)):
        _latest[database, new_name] = max(write, _latest.get((database, new_name)) or write)


def guarantee(table: Collection) -> int:
    """The timestamp that a read must see, or 0 if there has been no write of late."""
    return max(_guarantee(table.database, table.real_name), _guarantee(table.database, ANY_TABLE))


def _guarantee(database: str, table: str) -> int:
    if (write := _latest.get((database, table))) is None:
        return 0
    timestamp, when = write
    if (age := time.monotonic() - when) > _REMEMBERED_SECONDS:
        return 0
    # It moves on with the clock, so that others' writes are no later than Bounded allows.
    return timestamp + int(max(0.0, age - _BOUNDED_LAG_SECONDS) * _TICKS_PER_SECOND)
