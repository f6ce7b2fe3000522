"""Slows the guessing of passwords. It only ever delays: no user or address is barred."""

import asyncio
import ipaddress
import time
from weakref import WeakValueDictionary

from proxy.session.shared_memory import FAILURES, SharedMemory, cell_for

_FREE_FOR_USER, _FREE_FOR_ADDRESS = 3, 30
_FIRST_DELAY, _LONGEST_DELAY = 0.125, 2.0
_MEMORY_SECONDS = 60
_WAITING_AT_ONCE = 8

_queues: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()


class Throttle:
    """The recent failures, in all workers, of one address, and of one user from there."""

    def __init__(self, memory: SharedMemory, host: str, user: str) -> None:
        network = _network(host)
        self._memory = memory
        self._address = cell_for(network, FAILURES)
        self._source = f"{network} {user}"
        self._user = cell_for(self._source, FAILURES)

    def delay(self) -> float:
        excess = max(
            self._count(self._user) - _FREE_FOR_USER, self._count(self._address) - _FREE_FOR_ADDRESS
        )
        return 0.0 if excess < 0 else min(_FIRST_DELAY * 2.0 ** min(excess, 16), _LONGEST_DELAY)

    async def wait(self, *, failed: bool = False) -> None:
        """Only a few at a time, or guessing on many connections would be as quick as ever."""
        delay = self.delay()
        if failed:
            self.failed()
        if delay:
            async with _queues.setdefault(self._source, asyncio.Semaphore(_WAITING_AT_ONCE)):
                await asyncio.sleep(delay)

    def failed(self) -> None:
        # Otherwise one address could fill every cell, by making up names.
        if self._count(self._address) < _FREE_FOR_ADDRESS:
            self._add(self._user)
        self._add(self._address)

    def _count(self, cell: int) -> int:
        pairs = zip(self._memory.column(cell), self._memory.column(cell + 1), strict=True)
        return sum(count for count, until in pairs if until > time.monotonic())

    def _add(self, cell: int) -> None:
        own, now = self._memory.own, int(time.monotonic())
        own[cell] = own[cell] + 1 if own[cell + 1] > now else 1
        own[cell + 1] = now + _MEMORY_SECONDS


def _network(host: str) -> str:
    """Whoever has one IPv6 address has the whole /64."""
    return str(ipaddress.ip_network((host, 64), strict=False)) if ":" in host else host
