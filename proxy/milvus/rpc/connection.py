"""One HTTP/2 connection, and the calls on it."""

import asyncio
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from proxy.milvus.rpc import frames
from proxy.milvus.rpc.frames import (
    FRAME_BYTES,
    HEAD,
    HEAD_BYTES,
    MAX_NUMBER,
    NUMBER,
    PREFIX_BYTES,
    Code,
    ProtocolError,
    RpcError,
    outcome,
    reset_error,
)

QUIET_SECONDS = 4.0  # of silence during a call before a ping, and then before giving up
# gRPC servers hang up on a client that keeps pinging more often than every five minutes, unless
# they have answered a call in between. So a trifling call, the probe, follows each answered ping.
_FREE_PINGS, _TICKS_PER_LATER_PING = 2, 76
_LAST_STREAM = MAX_NUMBER
_REFILL_BYTES = 1 << 29


@dataclass(slots=True)
class _Call:
    reply: asyncio.Future[memoryview | RpcError]
    unsent: memoryview
    headers: dict[str, str]
    body: list[memoryview]
    received: int = 0
    sent: int = 0  # less what the server has since added to this stream's window


class Connection(asyncio.Protocol):
    """A socket that carries many calls. Our windows are wide, so only `max_reply` caps a reply."""

    _transport: asyncio.Transport
    _watchdog: asyncio.TimerHandle

    def __init__(self, max_reply: int, probe_headers: bytes) -> None:
        self._loop = asyncio.get_running_loop()
        self.greeted = asyncio.Event()  # the server's settings have come, or never will
        self.ended: str | None = None  # why it takes no more calls
        self._max_reply = max_reply
        self._probe_headers = probe_headers
        self._probe: asyncio.Task[None] | None = None
        self._calls: dict[int, _Call] = {}
        self._sending: dict[int, _Call] = {}
        self._queue: deque[asyncio.Future[None]] = deque()
        self._next_stream = 1
        self._max_streams = MAX_NUMBER
        self._window = self._stream_window = frames.FIRST_WINDOW
        self._input = b""
        self._output: list[bytes | memoryview] = []
        self._received = 0
        self._header_reader = frames.HeaderReader()
        self._unfinished: tuple[int, int, bytes] | None = None  # headers: stream, flags, block
        self._heard = self._pinged = False
        self._abandoned = False  # a call was cancelled, and nothing has been heard since
        self._unanswered_ticks = 0

    @property
    def is_full(self) -> bool:
        return len(self._calls) >= self._max_streams

    @property
    def is_closed(self) -> bool:
        return self._transport.is_closing()

    async def vacancy(self) -> None:
        """Wait until the server may take another call, or the connection ends."""
        self._queue.append(turn := self._loop.create_future())
        try:
            await turn
        except asyncio.CancelledError:
            self._admit()  # the turn may have been ours already
            raise

    async def call(self, header_block: bytes, request: bytes) -> memoryview:
        stream = self._next_stream
        self._next_stream += 2
        message = memoryview(len(request).to_bytes(PREFIX_BYTES) + request)
        call = self._calls[stream] = _Call(self._loop.create_future(), message, {}, [])
        is_flush_due = bool(self._output)
        self._output.append(frames.header_frames(stream, header_block))
        self._send(stream, call)
        if len(self._calls) == 1:
            self._flush()
        elif not is_flush_due:  # under load, the calls of one turn of the loop share a write
            self._loop.call_soon(self._flush)
        if self._next_stream > _LAST_STREAM:
            self._retire("its stream numbers are used up")
        try:
            reply = await call.reply
        except asyncio.CancelledError:
            self._abandoned = True
            self._finish(stream, RpcError(Code.CANCELLED, "cancelled"), reset=True)
            self._flush()
            raise
        if isinstance(reply, RpcError):
            raise reply
        return reply

    def abort(self, why: str) -> None:
        self._transport.abort()
        self._watchdog.cancel()
        if self.ended and self.ended != why:  # a GOAWAY says more than the hang-up that follows it
            why = f"{self.ended}, and {why}"
        self._retire(why)
        for stream, call in list(self._calls.items()):
            self._finish(stream, RpcError(Code.UNAVAILABLE, why, unprocessed=bool(call.unsent)))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._watchdog = self._loop.call_later(QUIET_SECONDS, self._watch)
        ours = (frames.ENABLE_PUSH, 0), (frames.INITIAL_WINDOW_SIZE, MAX_NUMBER)
        self._output.append(frames.PREFACE)
        self._write(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*each) for each in ours))
        self._write(frames.WINDOW_UPDATE, 0, 0, NUMBER.pack(2 * _REFILL_BYTES))
        self._flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(f"the connection was lost ({exc})" if exc else "the connection was closed")

    def data_received(self, data: bytes) -> None:
        self._heard, self._abandoned = True, False
        view, start = memoryview(self._input + data), 0
        total = len(view)
        try:
            while (payload := start + HEAD_BYTES) <= total:
                head, flags, stream = HEAD.unpack_from(view, start)
                kind, end = head & 0xFF, payload + (head >> 8)
                if end - payload > FRAME_BYTES:
                    raise ProtocolError("a frame is too long")
                if end > total:
                    break
                start = end
                if self._unfinished and kind != frames.CONTINUATION:
                    raise ProtocolError("its headers break off")
                if kind in _HANDLERS:
                    _HANDLERS[kind](self, flags, stream & MAX_NUMBER, view[payload:end])
        except (ProtocolError, struct.error) as error:
            self.abort(f"the server does not speak HTTP/2 as gRPC does: {error}")
        self._input = bytes(view[start:])
        self._flush()

    def _write(self, kind: int, flags: int, stream: int, payload: bytes | memoryview) -> None:
        self._output += HEAD.pack(len(payload) << 8 | kind, flags, stream), payload

    def _flush(self) -> None:
        if self._output and not self.is_closed:
            self._transport.write(b"".join(self._output))
        self._output.clear()

    def _send(self, stream: int, call: _Call) -> None:
        """Send as much of the request as the server's windows allow."""
        while unsent := call.unsent:
            size = min(len(unsent), FRAME_BYTES, self._window, self._stream_window - call.sent)
            if size <= 0:
                self._sending[stream] = call
                return
            call.unsent = unsent[size:]
            call.sent += size
            self._window -= size
            self._write(frames.DATA, 0 if call.unsent else frames.END_STREAM, stream, unsent[:size])

    def _send_more(self) -> None:
        waiting, self._sending = self._sending, {}
        # The smallest first, or a search would wait for all of a bulk load.
        for stream in sorted(waiting, key=lambda stream: len(waiting[stream].unsent)):
            self._send(stream, waiting[stream])

    def _finish(self, stream: int, reply: memoryview | RpcError, *, reset: bool = False) -> None:
        if (call := self._calls.pop(stream, None)) is None:
            return
        if self._sending.pop(stream, None) or reset:
            self._write(frames.RST_STREAM, 0, stream, frames.CANCEL)
        if not call.reply.done():
            call.reply.set_result(reply)
        if self._queue or self.ended:
            self._admit()

    def _retire(self, why: str) -> None:
        self.ended = self.ended or why
        self.greeted.set()
        self._admit()

    def _admit(self) -> None:
        """Wake those who wait for a place. A retired connection closes after its last call."""
        places = len(self._queue) if self.ended else self._max_streams - len(self._calls)
        while self._queue and places > 0:
            if not (turn := self._queue.popleft()).done():
                turn.set_result(None)
                places -= 1
        if self.ended and not self._calls:
            self._transport.abort()

    def _watch(self) -> None:
        """Ping a silent server, then give up. Cancelled calls count, or it might never be seen."""
        self._watchdog = self._loop.call_later(QUIET_SECONDS, self._watch)
        heard, self._heard = self._heard, False
        if heard or not (self._calls or self._abandoned):
            self._pinged = False
        elif self._pinged:
            self.abort("the server has stopped responding")
        else:
            ticks = self._unanswered_ticks = self._unanswered_ticks + 1
            if ticks <= _FREE_PINGS or ticks % _TICKS_PER_LATER_PING == _FREE_PINGS:
                self._pinged = True
                self._write(frames.PING, 0, 0, bytes(8))
                self._flush()

    async def _send_probe(self) -> None:
        with suppress(RpcError):  # a refusal is as good an answer as any
            if self._calls and not (self.ended or self.is_full):
                await self.call(self._probe_headers, b"")
        self._probe = None

    def _on_data(self, flags: int, stream: int, payload: memoryview) -> None:
        self._received += len(payload)
        if self._received >= _REFILL_BYTES:
            self._write(frames.WINDOW_UPDATE, 0, 0, NUMBER.pack(self._received))
            self._received = 0
        if (call := self._calls.get(stream)) is None:
            return
        call.body.append(frames.unpadded(payload) if flags & frames.PADDED else payload)
        call.received += len(payload)
        if call.received > self._max_reply:
            problem = f"the reply is larger than max ({self._max_reply} bytes)"
            self._finish(stream, RpcError(Code.RESOURCE_EXHAUSTED, problem), reset=True)
        elif flags & frames.END_STREAM:
            self._finish(stream, outcome(call.headers, b"".join(call.body)))

    def _on_continuation(self, flags: int, stream: int, payload: memoryview) -> None:
        if not self._unfinished or self._unfinished[0] != stream:
            raise ProtocolError("it continues headers that never began")
        (_, ends_stream, block), self._unfinished = self._unfinished, None
        if len(block) > frames.MAX_HEADER_BYTES:
            raise ProtocolError("its headers are too long")
        flags = flags & frames.END_HEADERS | ends_stream
        self._on_headers(flags, stream, memoryview(block + payload))

    def _on_headers(self, flags: int, stream: int, payload: memoryview) -> None:
        if flags & frames.PADDED:
            payload = frames.unpadded(payload)
        block = bytes(payload[5:] if flags & frames.PRIORITY else payload)
        if not flags & frames.END_HEADERS:
            self._unfinished = stream, flags & frames.END_STREAM, block
            return
        self._unanswered_ticks = 0
        headers = self._header_reader.read(block)  # even of a cancelled call: they fill the table
        if call := self._calls.get(stream):
            call.headers |= headers
            if flags & frames.END_STREAM:
                self._finish(stream, outcome(call.headers, b"".join(call.body)))

    def _on_reset(self, flags: int, stream: int, payload: memoryview) -> None:
        self._sending.pop(stream, None)  # a reset is never answered with another
        self._finish(stream, reset_error(*NUMBER.unpack(payload)))

    def _on_settings(self, flags: int, stream: int, payload: memoryview) -> None:
        if flags & frames.ACK:
            return
        theirs = dict(frames.SETTING.iter_unpack(payload))
        self._max_streams = theirs.get(frames.MAX_CONCURRENT_STREAMS, self._max_streams)
        self._stream_window = theirs.get(frames.INITIAL_WINDOW_SIZE, self._stream_window)
        self._write(frames.SETTINGS, frames.ACK, 0, b"")
        self.greeted.set()
        self._send_more()
        self._admit()

    def _on_push(self, flags: int, stream: int, payload: memoryview) -> None:
        raise ProtocolError("it pushes, which we have turned off")

    def _on_ping(self, flags: int, stream: int, payload: memoryview) -> None:
        if not flags & frames.ACK:
            self._write(frames.PING, frames.ACK, 0, payload)
        elif not self._probe:
            self._probe = self._loop.create_task(self._send_probe())

    def _on_goaway(self, flags: int, stream: int, payload: memoryview) -> None:
        last, why = frames.goaway(payload)
        self._retire(why)
        for refused in [each for each in self._calls if each > last]:
            self._finish(refused, RpcError(Code.UNAVAILABLE, why, unprocessed=True))

    def _on_window_update(self, flags: int, stream: int, payload: memoryview) -> None:
        more = NUMBER.unpack(payload)[0] & MAX_NUMBER
        if stream == 0:
            self._window += more
        elif call := self._calls.get(stream):
            call.sent -= more
        if self._sending:
            self._send_more()


_HANDLERS: dict[int, Callable[[Connection, int, int, memoryview], None]] = {
    frames.DATA: Connection._on_data,
    frames.HEADERS: Connection._on_headers,
    frames.CONTINUATION: Connection._on_continuation,
    frames.RST_STREAM: Connection._on_reset,
    frames.SETTINGS: Connection._on_settings,
    frames.PUSH_PROMISE: Connection._on_push,
    frames.PING: Connection._on_ping,
    frames.GOAWAY: Connection._on_goaway,
    frames.WINDOW_UPDATE: Connection._on_window_update,
}
