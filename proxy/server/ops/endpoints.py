"""/metrics, /live and /ready, on a port of their own."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus

from proxy.config import Config
from proxy.errors import SqlError, StartupError, State
from proxy.milvus import Endpoint, Engine
from proxy.server.auth.accounts import list_databases
from proxy.server.ops.metrics import exposition
from proxy.session.shared_memory import SharedMemory

_MAX_REQUEST_BYTES = 8192
_MAX_CLIENTS = 64
_REQUEST_SECONDS = 5
_PROBE_SECONDS = 2
_TRUST_PROBE_SECONDS = 1
_HEAD = (
    "HTTP/1.1 {0.value} {0.phrase}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
    "Content-Length: {1}\r\nConnection: close\r\n\r\n"
)

_log = logging.getLogger(__name__)


class Endpoints:
    def __init__(self, config: Config, milvus: Endpoint, memory: SharedMemory) -> None:
        self._config = config
        self._engine = Engine(milvus)
        self._memory = memory
        self._server: asyncio.Server | None = None
        self._clients: dict[asyncio.StreamWriter, None] = {}  # the oldest first
        self._accepting = False
        self._probing = asyncio.Lock()
        self._milvus_up, self._probed = False, -math.inf
        self._first_look: asyncio.Task[None] | None = None

    async def start(self) -> int | None:
        """Listen, if that is wanted, and say on which port."""
        self._first_look = asyncio.create_task(self._warn_if_unusable())
        ops = self._config.ops
        if ops.port is None:
            return None
        try:
            self._server = await asyncio.start_server(
                self._serve, ops.host, ops.port, limit=_MAX_REQUEST_BYTES
            )
        except OSError as error:
            raise StartupError(
                f"cannot listen on {ops.host}:{ops.port}: {error.strerror}. Change ops.port."
            ) from None
        return int(self._server.sockets[0].getsockname()[1])

    async def stop(self) -> None:
        if self._server:
            self._server.close()
        if self._first_look:
            self._first_look.cancel()
        await self._engine.close()

    @contextmanager
    def accepting(self) -> Iterator[None]:
        self._accepting = True
        try:
            yield
        finally:
            self._accepting = False

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._clients) >= _MAX_CLIENTS:
            oldest = next(iter(self._clients))
            del self._clients[oldest]
            oldest.close()
        self._clients[writer] = None
        with closing(writer), suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            try:
                async with asyncio.timeout(_REQUEST_SECONDS):
                    method, target, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
                    status, body = await self._answer(target.partition(b"?")[0])
            finally:
                self._clients.pop(writer, None)
            if not writer.is_closing():
                writer.write(_HEAD.format(status, len(body)).encode() + body * (method != b"HEAD"))

    async def _answer(self, path: bytes) -> tuple[HTTPStatus, bytes]:
        match path:
            case b"/live":
                return HTTPStatus.OK, b"live\n"
            case b"/ready" if not self._accepting:
                return HTTPStatus.SERVICE_UNAVAILABLE, b"starting or stopping\n"
            case b"/ready" if not await self._probe():
                return HTTPStatus.SERVICE_UNAVAILABLE, b"Milvus cannot be used\n"
            case b"/ready":
                return HTTPStatus.OK, b"ready\n"
            case b"/metrics":
                return HTTPStatus.OK, exposition(self._memory, milvus_up=await self._probe())
        return HTTPStatus.NOT_FOUND, b"there are /metrics, /live and /ready\n"

    async def _warn_if_unusable(self) -> None:
        try:
            await list_databases(self._engine)
        except SqlError as error:
            if not is_expected_refusal(self._config, error):
                advice = error.hint or "Run `pgmilvus check`."
                _log.warning("%s. Logins fail until that is put right. %s", error.message, advice)

    async def _probe(self) -> bool:
        async with self._probing:
            if time.monotonic() > self._probed + _TRUST_PROBE_SECONDS:
                try:
                    await list_databases(self._engine, _PROBE_SECONDS)
                    self._milvus_up = True
                except SqlError as error:
                    self._milvus_up = is_expected_refusal(self._config, error)
                self._probed = time.monotonic()
            return self._milvus_up


def is_expected_refusal(config: Config, error: SqlError) -> bool:
    """Where all users bring credentials for Milvus, the proxy needs none of its own."""
    own = [u.milvus_token or u.milvus_token_file or u.milvus_token_variable for u in config.users]
    has_password = config.password or config.password_file
    needs_none = config.login == "milvus" or (bool(own) and all(own) and not has_password)
    return needs_none and error.sqlstate == State.INVALID_AUTHORIZATION_SPECIFICATION
