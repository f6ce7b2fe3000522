"""A client's socket, plain or under TLS, as messages in and bytes out, with back-pressure.

The event loop's own TLS cannot take over bytes that were read already, as direct TLS needs.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any, cast

from proxy.errors import SqlError, State
from proxy.wire import backend, frontend
from proxy.wire.decoder import Decoder

ALPN = "postgresql"
_RECORD = 16 * 1024  # OpenSSL's buffers never shrink, so they get this much at a time


class Tls:
    __slots__ = ("_incoming", "_outgoing", "_ssl")

    def __init__(self, context: ssl.SSLContext) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    @property
    def speaks_postgresql(self) -> bool:
        return self._ssl.selected_alpn_protocol() == ALPN

    @property
    def cipher(self) -> tuple[str, str, int] | None:
        cipher = self._ssl.cipher()
        return (cipher[0], self._ssl.version() or "", cipher[2]) if cipher else None

    def decrypt(self, data: bytes) -> bytes:
        """The plain text. Handshake replies are left for `pending`. Raises SSLError."""
        plain = []
        for start in range(0, len(data), _RECORD):
            self._incoming.write(data[start : start + _RECORD])
            with suppress(ssl.SSLWantReadError):
                while self._incoming.pending and (piece := self._ssl.read(_RECORD)):
                    plain.append(piece)
        if self._incoming.pending:
            raise ssl.SSLError("data after the end of TLS")
        return b"".join(plain)

    def encrypt(self, data: bytes) -> bytes:
        if self._ssl.version() is None:  # in the handshake, nothing can be said yet
            return b""
        records = []
        for start in range(0, len(data), _RECORD):
            self._ssl.write(data[start : start + _RECORD])
            records.append(self._outgoing.read())
        return b"".join(records)

    def pending(self) -> bytes:
        """What TLS itself has to send."""
        return self._outgoing.read()

    def goodbye(self) -> bytes:
        with suppress(ssl.SSLError):
            self._ssl.unwrap()
        return self.pending()


SHUTDOWN = "terminating connection due to administrator command"
_READ_AHEAD = 256 * 1024
_WRITE_BATCH = 64 * 1024
_MESSAGES_PER_YIELD = 32


class Stream(asyncio.Protocol):
    """Runs `serve` as one task for as long as the client is there."""

    transport: asyncio.Transport
    peer: tuple[str, int]
    task: asyncio.Task[None]

    def __init__(
        self, serve: Callable[["Stream"], Coroutine[Any, Any, None]], max_message: int
    ) -> None:
        self.decoder = Decoder(max_message)
        self.tls: Tls | None = None
        self._serve = serve
        self._output: list[bytes] = []
        self._queued = 0
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._reading = True
        self._taken = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer = (transport.get_extra_info("peername") or ("", 0))[:2]
        self.task = asyncio.create_task(self._serve(self))

    def connection_lost(self, exc: Exception | None) -> None:
        self.task.cancel()

    def data_received(self, data: bytes) -> None:
        self.decoder.feed(self._decrypt(self.tls, data) if self.tls else data)
        if self._readable and not self._readable.done():
            self._readable.set_result(None)
        elif self.decoder.buffered > _READ_AHEAD:
            self._reading = False
            self.transport.pause_reading()

    def start_tls(self, context: ssl.SSLContext, received: bytes = b"") -> None:
        self.write()
        self.tls = Tls(context)
        self.data_received(received)

    def _decrypt(self, tls: Tls, data: bytes) -> bytes:
        try:
            data = tls.decrypt(data)
        except ssl.SSLError:
            self.transport.write(tls.pending())
            self.transport.abort()
            return b""
        if reply := tls.pending():
            self.transport.write(reply)
        return data

    def pause_writing(self) -> None:
        self._writable = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        if self._writable:
            self._writable.set_result(None)
        self._writable = None

    async def receive(self) -> frontend.Message:
        if self.should_yield():
            await self.flush()
        while (message := self.decoder.next_message()) is None:
            await self.readable()
        if not self._reading and self.decoder.buffered <= _READ_AHEAD:
            self._resume_reading()  # or the loss of the client would go unnoticed
        return message

    def readable(self) -> asyncio.Future[None]:
        """Send what is queued, and give a future for the next bytes to come."""
        self.write()
        if not self._reading:
            self._resume_reading()
        self._taken = 0
        self._readable = asyncio.get_running_loop().create_future()
        return self._readable

    def _resume_reading(self) -> None:
        self._reading = True
        self.transport.resume_reading()

    def should_yield(self) -> bool:
        """Whether to flush now, so that a pipeline neither starves others nor piles up answers."""
        self._taken += 1
        if self._taken > _MESSAGES_PER_YIELD or self._queued > _WRITE_BATCH or self._writable:
            self._taken = 0
        return not self._taken

    def send(self, data: bytes) -> None:
        self._output.append(data)
        self._queued += len(data)

    @property
    def has_batch(self) -> bool:
        return self._queued > _WRITE_BATCH

    def write(self) -> None:
        if self._output and not self.transport.is_closing():
            data = b"".join(self._output)
            self.transport.write(self.tls.encrypt(data) if self.tls else data)
        self._output.clear()
        self._queued = 0

    async def flush(self) -> None:
        self.write()
        # Shielded, since a cancelled statement leaves the client no readier to read.
        await (asyncio.shield(self._writable) if self._writable else asyncio.sleep(0))

    async def copy_in(self) -> AsyncIterator[bytes]:
        while True:
            match await self.receive():
                case frontend.CopyData(data):
                    yield data
                case frontend.CopyDone():
                    return
                case frontend.CopyFail(reason):
                    raise SqlError(State.QUERY_CANCELED, f"COPY from stdin failed: {reason}")
                case frontend.Flush() | frontend.Sync():
                    pass  # drivers send these before they learn that the statement is a COPY
                case _:
                    raise SqlError(State.PROTOCOL_VIOLATION, "unexpected message during COPY")

    def dismiss(self, sqlstate: str = State.ADMIN_SHUTDOWN, why: str = SHUTDOWN) -> None:
        """Take no more messages, and end the connection once the client has all its answers."""
        self.send(backend.error_response(SqlError(sqlstate, why), "FATAL"))
        self.decoder = Decoder(0)
        self._hang_up()

    def terminate(self, sqlstate: str = State.ADMIN_SHUTDOWN, why: str = SHUTDOWN) -> None:
        self.dismiss(sqlstate, why)
        self.close()

    def close(self) -> None:
        self._hang_up()
        if self.transport.get_write_buffer_size():
            self.transport.abort()  # or we would wait for a client that does not read

    def _hang_up(self) -> None:
        self.write()
        if self.tls and not self.transport.is_closing():
            self.transport.write(self.tls.goodbye())
        self.transport.close()
