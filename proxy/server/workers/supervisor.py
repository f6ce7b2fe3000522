"""Starts the workers, starts again those that die, and stops them."""

import asyncio
import shutil
import signal
import socket
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from proxy import processes
from proxy.errors import StartupError
from proxy.server.auth.policy import Policy
from proxy.server.workers.calls import frame
from proxy.server.workers.worker import Adopt, Setup
from proxy.session.shared_memory import CONNECTIONS, SharedMemory

READY = "ready"
_RESTARTS = 6  # that fail in a row, before the whole proxy gives up
_GRACE_SECONDS = 30  # beyond the time for draining


class _Child:
    """We keep its sockets open, so clients that arrive while it restarts only wait."""

    def __init__(
        self, number: int, setup: Setup, memory: SharedMemory, sockets: Sequence[socket.socket]
    ) -> None:
        self._number, self._name = number, f"worker {number}"
        self._setup = setup
        self._memory = memory
        self._sockets = sockets
        self._process: Process | None = None
        self.is_lost = False

    async def start(self) -> Process:
        self._setup.addresses[self._number].parent.mkdir(mode=0o700, exist_ok=True)
        descriptors = [self._memory.descriptor, *(each.fileno() for each in self._sockets)]
        process = self._process = await processes.spawn(
            __package__, self._number, *descriptors, pass_fds=descriptors
        )
        self.tell(self._setup)
        assert process.stdout
        if (await process.stdout.readline()).decode().strip() != READY:
            raise StartupError(f"{self._name} ended with status {await process.wait()}")
        return process

    def tell(self, order: Setup | Policy) -> None:
        if self._process and (pipe := self._process.stdin) and not pipe.is_closing():
            pipe.write(frame(order))

    async def keep_running(self) -> None:
        """Returns only if it cannot: its share of new clients would then wait for ever."""
        await processes.supervise(self._name, self._run, _RESTARTS)
        self.is_lost = True
        signal.raise_signal(signal.SIGTERM)

    async def _run(self) -> int:
        if (process := self._process) is None or process.returncode is not None:
            process = await self.start()
        status = await process.wait()
        self._memory.row(self._number)[CONNECTIONS] = 0
        return status

    async def stop(self) -> None:
        for each in self._sockets:
            each.close()
        seconds = self._setup.config.limits.drain_seconds + _GRACE_SECONDS
        await processes.stop(self._name, self._process, seconds)


@asynccontextmanager
async def supervising(
    setup: Setup, memory: SharedMemory, sockets: Sequence[Sequence[socket.socket]]
) -> AsyncIterator[Adopt]:
    folder = Path(tempfile.mkdtemp(prefix="pgmilvus-"))
    setup.addresses = [folder / f"{number}.sock" for number in range(memory.workers)]
    children = [_Child(number, setup, memory, own) for number, own in enumerate(sockets)]

    def adopt(policy: Policy) -> None:
        setup.policy = policy
        for child in children:
            child.tell(policy)

    tasks: list[asyncio.Task[object]] = [asyncio.create_task(child.start()) for child in children]
    try:
        await asyncio.gather(*tasks)
        tasks = [asyncio.create_task(child.keep_running()) for child in children]
        yield adopt
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(child.stop() for child in children))
        shutil.rmtree(folder, ignore_errors=True)
    if any(child.is_lost for child in children):
        raise StartupError("a worker cannot be started again; the log above says why")
