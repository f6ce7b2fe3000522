"""A server's address, with a connection that is made whenever one is needed."""

import asyncio
from functools import lru_cache, partial

from proxy.milvus.endpoint import Endpoint
from proxy.milvus.rpc.connection import Connection
from proxy.milvus.rpc.frames import Code, RpcError, header_block

CONNECT_SECONDS = 5.0
_PROBE_PATH = "/grpc.health.v1.Health/Check"

Metadata = tuple[tuple[str, str], ...]


class Channel:
    def __init__(self, endpoint: Endpoint, max_reply: int) -> None:
        self._endpoint = endpoint
        probe = _request_headers(endpoint, _PROBE_PATH, (), None)
        self._new_connection = partial(Connection, max_reply, probe)
        self._connections: list[Connection] = []  # all but the last only finish their calls
        self._connecting: asyncio.Task[str | None] | None = None
        self._headers = lru_cache(256)(partial(_request_headers, endpoint))

    async def call(
        self, path: str, request: bytes, metadata: Metadata = (), timeout: float | None = None
    ) -> memoryview:
        """The reply, or RpcError. Cancelling the caller ends the call on the server too."""
        headers = self._headers(path, metadata, timeout)
        if timeout is None:
            return await (await self._connection()).call(headers, request)
        try:
            async with asyncio.timeout(timeout):
                return await (await self._connection()).call(headers, request)
        except TimeoutError:
            raise RpcError(Code.DEADLINE_EXCEEDED, f"no reply in {timeout:g} s") from None

    async def close(self) -> None:
        if self._connecting:
            await asyncio.wait([self._connecting])
        while self._connections:
            self._connections.pop().abort("the connection was closed")

    async def _connection(self) -> Connection:
        """A connection that can take a call at once."""
        while True:
            newest = self._connections[-1] if self._connections else None
            if newest is None or newest.ended or newest.is_closed:
                self._connecting = self._connecting or asyncio.create_task(self._connect())
                if failure := await asyncio.shield(self._connecting):
                    raise RpcError(Code.UNAVAILABLE, failure)
            elif newest.is_full:
                await newest.vacancy()
            else:
                return newest

    async def _connect(self) -> str | None:
        """Try once to connect, for all who wait. Returns the reason if that fails."""
        connection = None
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await self._open()
                await connection.greeted.wait()
        except (OSError, UnicodeError) as error:  # the latter for an impossible host name
            failure = f"cannot connect: {str(error) or 'no answer'}"
            if connection:
                connection.abort(failure)
            return failure
        finally:
            self._connecting = None
        self._connections = [*(old for old in self._connections if not old.is_closed), connection]
        return connection.ended

    async def _open(self) -> Connection:
        loop, endpoint = asyncio.get_running_loop(), self._endpoint
        if isinstance(endpoint.address, str):
            opening = loop.create_unix_connection(self._new_connection, endpoint.address)
        else:
            opening = loop.create_connection(
                self._new_connection,
                *endpoint.address,
                ssl=endpoint.tls,
                server_hostname=endpoint.server_name,
            )
        return (await opening)[1]


def _request_headers(
    endpoint: Endpoint, path: str, metadata: Metadata, timeout: float | None
) -> bytes:
    is_local = isinstance(endpoint.address, str)
    headers = {
        ":method": "POST",
        ":scheme": "https" if endpoint.tls else "http",
        ":path": path,
        ":authority": "localhost" if is_local else endpoint.server_name or endpoint.target,
        "content-type": "application/grpc",
        "te": "trailers",
        "user-agent": "pgmilvus",
    }
    if timeout is not None:
        headers["grpc-timeout"] = f"{min(round(timeout * 1000), 99_999_999)}m"
    return header_block(headers | dict(metadata))
