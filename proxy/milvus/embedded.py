"""The embedded engine as a supervised child process."""

import asyncio
import logging
import os
import re
from asyncio.subprocess import Process
from contextlib import suppress
from functools import partial
from pathlib import Path

from proxy import processes
from proxy.errors import StartupError
from proxy.milvus.protos import milvus_pb
from proxy.milvus.rpc.channel import Endpoint
from proxy.milvus.transport import MilvusError, Transport
from proxy.temporary import TemporaryFolder

_NAME = "the embedded Milvus"
STOP_SECONDS = 60.0
# Probes are counted, rather than time, so that a pause of the proxy itself kills nothing.
PROBE_SECONDS, FAILED_PROBES = 2.0, 5
_MISTAKEN_PATH = re.compile(r"[^/]*:\d+|\.")  # host:port, or none: it would open an empty database
_DEFAULTS = {
    "GRPC_VERBOSITY": "NONE",  # it shares our terminal
    "OMP_NUM_THREADS": "1",  # each call has a thread already, and idle helpers would spin
    # One heap for all threads and for Arrow, so that what a merge frees is used again.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
}

log = logging.getLogger(__name__)


class EmbeddedMilvus:
    """The engine's process. It listens on a socket for this OS user, or on a loopback port."""

    def __init__(self, path: str | Path, port: int | None = None) -> None:
        if _MISTAKEN_PATH.fullmatch(str(Path(path))):
            raise StartupError(
                "milvus.uri must be a URI such as http://host:19530, or a folder such as ./data.db"
            )
        self._path = Path(path).expanduser().absolute()
        self._port = port
        self._folder: TemporaryFolder | None = None  # of its socket
        self._process: Process | None = None
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self) -> str:
        """Return the engine's URI, which stays the same across restarts, once it answers."""
        if self._port is None:
            self._folder = TemporaryFolder("engine")
        try:
            await self._spawn()
        except BaseException:
            await self.stop()
            raise
        uri = self._address if self._folder else f"http://{self._address}"
        self._supervisor = asyncio.create_task(
            processes.supervise(_NAME, partial(self._run, Endpoint(uri)))
        )
        return uri

    async def stop(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        await processes.stop(_NAME, self._process, STOP_SECONDS)
        if self._folder:
            self._folder.remove()
        self._folder = self._process = self._supervisor = None

    @property
    def _address(self) -> str:
        return (
            f"unix:{self._folder.path}/milvus.sock" if self._folder else f"127.0.0.1:{self._port}"
        )

    async def _spawn(self) -> Process:
        process = self._process = await processes.spawn(
            *("proxy.engine", self._path, self._address),
            env={**_DEFAULTS, **os.environ, "PYTHON_DOTENV_DISABLED": "1"},  # pymilvus reads .env
        )
        assert process.stdout
        answer = (await process.stdout.readline()).decode(errors="replace").strip()
        if not answer.startswith("ready "):
            status = await process.wait()
            reason = answer or f"it ended with status {status}"
            raise StartupError(f"cannot start the embedded Milvus in {self._path}: {reason}")
        self._port = int(answer.split()[1])
        return process

    async def _run(self, endpoint: Endpoint) -> int:
        if (process := self._process) is None or process.returncode is not None:
            process = await self._spawn()
        await _watch(process, endpoint)
        return await process.wait()


async def _watch(process: Process, endpoint: Endpoint) -> None:
    """Wait until the engine ends, and end it if it hangs. Its log has every acknowledged row."""
    transport, failures = Transport(endpoint), 0
    try:
        while failures < FAILED_PROBES:
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), PROBE_SECONDS / 2)
                return
            failures += 1
            with suppress(MilvusError):
                request = milvus_pb.CheckHealthRequest()
                if (await transport.call_once("CheckHealth", request, "", PROBE_SECONDS)).isHealthy:
                    failures = 0
        log.warning("the embedded Milvus hangs, and is killed")
        processes.kill(process)
    finally:
        await transport.close()
