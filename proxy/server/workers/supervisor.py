"""Starts the workers, starts again those that die, and stops them."""

import asyncio
import logging
import shutil
import signal
import socket
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from proxy.errors import StartupError
from proxy.server.auth.policy import Policy
from proxy.server.workers.calls import frame
from proxy.server.workers.worker import Adopt, Setup
from proxy.session.shared_memory import CONNECTIONS, SharedMemory

READY = "ready"
_RESTART_SECONDS = 0.5
_RESTARTS = 5  # that fail in a row, before the whole proxy gives up
_GRACE_SECONDS = 30  # beyond the time for draining

_log = logging.getLogger(__name__)


class _Child:
    """We keep its sockets open, so clients that arrive while it restarts only wait."""

    def __init__(
        self, number: int, setup: Setup, memory: SharedMemory, sockets: Sequence[socket.socket]
    ) -> None:
        self._number = number
        self._setup = setup
        self._memory = memory
        self._sockets = sockets
        self._process: Process | None = None
        self.is_lost = False

    async def start(self) -> None:
        self._setup.addresses[self._number].parent.mkdir(mode=0o700, exist_ok=True)
        descriptors = [self._memory.descriptor, *(each.fileno() for each in self._sockets)]
        process = self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __package__, *map(str, (self._number, *descriptors))),
            stdin=PIPE,
            stdout=PIPE,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the supervisor
        )
        self.tell(self._setup)
        assert process.stdout
        if (await process.stdout.readline()).decode().strip() != READY:
            raise StartupError(f"worker {self._number} ended with status {await process.wait()}")

    def tell(self, order: Setup | Policy) -> None:
        if self._process and (pipe := self._process.stdin) and not pipe.is_closing():
            pipe.write(frame(order))

    async def keep_running(self) -> None:
        """Returns only if it cannot: its share of new clients would then wait for ever."""
        failures = 0
        while self._process and failures < _RESTARTS:
            status = await self._process.wait()
            self._memory.row(self._number)[CONNECTIONS] = 0
            _log.warning("worker %d ended with status %d; restarting", self._number, status)
            await asyncio.sleep(_RESTART_SECONDS)
            try:
                await self.start()
            except (StartupError, OSError) as error:
                _log.error("%s", error)
                failures += 1
            else:
                failures = 0
        self.is_lost = True
        signal.raise_signal(signal.SIGTERM)

    async def stop(self) -> None:
        for each in self._sockets:
            each.close()
        if (process := self._process) and process.stdin:
            process.stdin.close()
            seconds = self._setup.config.limits.drain_seconds + _GRACE_SECONDS
            try:
                await asyncio.wait_for(process.wait(), seconds)
            except TimeoutError:
                _log.warning("worker %d did not stop in time, and is killed", self._number)
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()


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

    tasks = [asyncio.create_task(child.start()) for child in children]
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
