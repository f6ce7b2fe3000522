"""Where a Milvus is and how to log in to it, with a connection made whenever one is needed."""

import asyncio
import ssl
from functools import cache, lru_cache, partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from proxy.errors import StartupError
from proxy.milvus.rpc.connection import Connection
from proxy.milvus.rpc.frames import Code, RpcError, header_block

_DEFAULT_PORTS = {"http": 19530, "https": 443}
_URI_FORMS = "write http://host:port, https://host[:port] or unix:/path"

_File = str | Path | None


class Endpoint:
    """A checked address. `uri` is free of credentials, and safe to show."""

    def __init__(
        self,
        uri: str,
        token: str | None = None,
        ca_file: _File = None,
        cert_file: _File = None,
        key_file: _File = None,
        server_name: str | None = None,
        release: str | None = None,
    ) -> None:
        self.release = release  # by the operator's word, for a server that does not give it
        self.address: str | tuple[str, int]  # a socket's path, or a host and port
        if uri.startswith("unix:"):
            self.uri, self.target, login = uri, uri, None
            self.address = uri.removeprefix("unix:").removeprefix("//")
        else:
            scheme, host, port, login = _split(uri)
            self.target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            self.uri, self.address = f"{scheme}://{self.target}", (host, port)
        self.token = token or login
        self.secure = self.uri.startswith("https:")
        if not self.secure and (ca_file or cert_file or key_file or server_name):
            raise StartupError(f"TLS settings are given, but {self.uri} is not an https:// URI")
        if bool(cert_file) != bool(key_file):
            raise StartupError("a client certificate for Milvus and its key must be given together")
        self.server_name = server_name or None
        self._files = ca_file or None, cert_file, key_file
        if self.secure:
            _tls(*self._files)  # so that a bad file shows at the start

    @property
    def tls(self) -> ssl.SSLContext | None:
        return _tls(*self._files) if self.secure else None

    def __repr__(self) -> str:
        return f"Endpoint({self.uri!r})"


def _split(uri: str) -> tuple[str, str, int, str | None]:
    """Scheme, host, port and credentials. Errors never quote the URI: it may hold a password."""
    try:
        parts = urlsplit(uri)
        host, port = parts.hostname, parts.port
    except ValueError:
        raise StartupError(f"the Milvus URI is malformed: {_URI_FORMS}") from None
    if parts.scheme not in _DEFAULT_PORTS or not host:
        raise StartupError(f"the Milvus URI is not understood: {_URI_FORMS}")
    if parts.path.strip("/") or parts.query or parts.fragment:
        raise StartupError(f"the Milvus URI must end after the port: {_URI_FORMS}")
    login = unquote(parts.netloc.rpartition("@")[0]) or None
    return parts.scheme, host, port or _DEFAULT_PORTS[parts.scheme], login


@cache
def _tls(ca_file: _File, cert_file: _File, key_file: _File) -> ssl.SSLContext:
    files = str(ca_file)
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            files = f"{cert_file} or {key_file}"
            context.load_cert_chain(cert_file, key_file, password="")  # never ask the terminal
    except OSError as error:
        raise StartupError(f"cannot read the TLS file {files}: {error.strerror}") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as in gRPC: home-made authorities fail it
    context.set_alpn_protocols(["h2"])
    return context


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
        connection = None
        try:
            async with asyncio.timeout(timeout):
                connection = await self._connection()
                return await connection.call(headers, request)
        except TimeoutError:
            late = f"no reply in {timeout:g} s"
            raise RpcError(Code.DEADLINE_EXCEEDED, late, unprocessed=not connection) from None

    @property
    def current(self) -> Connection | None:
        """The connection that takes new calls. A server that restarts has ended it."""
        newest = self._connections[-1] if self._connections else None
        return None if newest is None or newest.ended or newest.is_closed else newest

    async def close(self) -> None:
        if self._connecting:
            await asyncio.wait([self._connecting])
        while self._connections:
            self._connections.pop().abort("the connection was closed")

    async def _connection(self) -> Connection:
        """A connection that can take a call at once."""
        while True:
            if (newest := self.current) is None:
                self._connecting = self._connecting or asyncio.create_task(self._connect())
                if failure := await asyncio.shield(self._connecting):
                    raise RpcError(Code.UNAVAILABLE, failure, unprocessed=True)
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
