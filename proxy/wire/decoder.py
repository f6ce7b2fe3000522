"""Cuts a client's bytes into messages, and knows which may come when.

    STARTUP --StartupMessage--> LOGIN --logged_in()--> READY <--Sync-- SKIPPING
                                                         '---failed()---^

A broken frame is fatal, since the next message cannot be found. A broken body, or one that is too
large, is an ordinary error: the message is dropped and the connection goes on.
"""

from collections.abc import Callable
from functools import lru_cache
from struct import Struct

from proxy.errors import FatalError, SqlError, State
from proxy.wire import frontend
from proxy.wire.frontend import Message
from proxy.wire.reader import BodyReader

MAX_LOGIN_MESSAGE = 10_000  # PostgreSQL's own cap on the first packet
_MAX_FRAME = 2**30  # and on any other

_TLS_HANDSHAKE = b"\x16"
_HEADER = Struct("!Bi")
_HEADER_BYTES = _HEADER.size
_REQUESTS: dict[int, type[Message]] = {
    80877102: frontend.CancelRequest,
    80877103: frontend.SSLRequest,
    80877104: frontend.GSSENCRequest,
}
_LOGIN: dict[int, type[Message]] = {
    ord("p"): frontend.PasswordMessage,
    ord("X"): frontend.Terminate,
}
_READY: dict[int, type[Message]] = {
    ord("Q"): frontend.SimpleQuery,
    ord("P"): frontend.Parse,
    ord("B"): frontend.Bind,
    ord("D"): frontend.Describe,
    ord("E"): frontend.Execute,
    ord("C"): frontend.Close,
    ord("H"): frontend.Flush,
    ord("S"): frontend.Sync,
    ord("F"): frontend.FunctionCall,
    ord("d"): frontend.CopyData,
    ord("c"): frontend.CopyDone,
    ord("f"): frontend.CopyFail,
    ord("X"): frontend.Terminate,
}
_EXTENDED = frozenset(b"PBDECH")
_CYCLE_STARTS = _EXTENDED | frozenset(b"QSF")
_ENDS_SKIPPING = frozenset(b"SX")
_REPEATED = frozenset(b"DEHS")  # clients send the same few again and again
_SHORT = 128


_STARTUP, _LOGGING_IN, _LISTENING, _SKIPPING = "STARTUP", "LOGIN", "READY", "SKIPPING"


def _read(kind: type[Message], data: bytes) -> Message:
    body = BodyReader(kind.__name__, data)
    message = kind.read(body)
    body.finish()
    return message


_read_again: Callable[..., Message] = lru_cache(256)(_read)


class Decoder:
    __slots__ = ("_buffer", "_extended", "_max_message", "_requests", "_stage", "_unwanted")

    def __init__(self, max_message: int) -> None:
        self._max_message = max_message
        self._buffer = bytearray()
        self._stage = _STARTUP
        self._requests: tuple[int, ...] = ()
        self._extended = False
        self._unwanted = 0  # bytes of a dropped message that are still to come

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        if self._unwanted:
            dropped = min(self._unwanted, len(data))
            self._unwanted -= dropped
            data = data[dropped:]
        self._buffer += data

    def take_tls_hello(self) -> bytes:
        """All bytes so far, if they start a TLS handshake. No startup packet starts that way."""
        if not self._buffer.startswith(_TLS_HANDSHAKE):
            return b""
        hello, self._buffer = bytes(self._buffer), bytearray()
        return hello

    def logged_in(self) -> None:
        self._stage = _LISTENING

    def failed(self) -> bool:
        """Note an error. True if it ends the cycle, False if the client's Sync will."""
        if self._extended:
            self._stage = _SKIPPING
        return not self._extended

    def executes_next(self, portal: str) -> bool:
        """Whether the next message is an Execute of this portal, and has arrived."""
        return self._buffer.startswith(b"E") and self._buffer.startswith(portal.encode() + b"\0", 5)

    def pipeline_goes_on(self) -> bool:
        """Whether another statement has begun to arrive, with no Sync before it."""
        buffer, start = self._buffer, 0
        # An Execute may be that of the running statement, if it began at its Describe.
        while buffer.startswith((b"E", b"H", b"C"), start) and start + _HEADER_BYTES <= len(buffer):
            start += 1 + max(4, _HEADER.unpack_from(buffer, start)[1])
        return buffer.startswith((b"P", b"B"), start)

    def next_message(self) -> Message | None:
        """The next whole message, or None if more bytes are needed."""
        buffer, stage = self._buffer, self._stage
        if stage is _STARTUP:
            return self._first_packet()
        kinds, longest = (
            (_LOGIN, MAX_LOGIN_MESSAGE) if stage is _LOGGING_IN else (_READY, _MAX_FRAME)
        )
        while len(buffer) >= _HEADER_BYTES:
            code, length = _HEADER.unpack_from(buffer)
            if code not in kinds:
                raise FatalError(State.PROTOCOL_VIOLATION, f"invalid frontend message type {code}")
            if not 4 <= length <= longest:
                raise FatalError(State.PROTOCOL_VIOLATION, "invalid message length")
            if stage is _SKIPPING:
                if code not in _ENDS_SKIPPING:
                    self._drop(length + 1)
                    continue
                self._stage = _LISTENING
            if code in _CYCLE_STARTS:
                self._extended = code in _EXTENDED
            if length > self._max_message:
                self._drop(length + 1)
                raise SqlError(
                    State.PROGRAM_LIMIT_EXCEEDED,
                    f"a message of {length} bytes is over the limit of {self._max_message}",
                    hint="Send less at a time, or raise limits.message_bytes.",
                )
            if len(buffer) <= length:
                return None
            body = bytes(buffer[_HEADER_BYTES : length + 1])
            del buffer[: length + 1]
            if code in _REPEATED and length < _SHORT:
                return _read_again(kinds[code], body)
            return _read(kinds[code], body)
        return None

    def _first_packet(self) -> Message | None:
        if len(self._buffer) < 4:
            return None
        length = int.from_bytes(self._buffer[:4])
        if not 8 <= length <= MAX_LOGIN_MESSAGE:
            raise FatalError(State.PROTOCOL_VIOLATION, "invalid length of startup packet")
        if len(self._buffer) < length:
            return None
        body = BodyReader("startup", bytes(self._buffer[4:length]))
        del self._buffer[:length]
        code = body.uint32()
        is_request = code in _REQUESTS and code not in self._requests
        message = self._request(code, body) if is_request else self._startup(code, body)
        body.finish()
        return message

    def _request(self, code: int, body: BodyReader) -> Message:
        self._requests += (code,)
        message = _REQUESTS[code].read(body)
        if self._buffer and not isinstance(message, frontend.CancelRequest):
            raise FatalError(
                State.PROTOCOL_VIOLATION, "received unencrypted data after a request for encryption"
            )
        return message

    def _startup(self, version: int, body: BodyReader) -> Message:
        major, minor = divmod(version, 1 << 16)
        if major != 3:
            raise FatalError(
                State.FEATURE_NOT_SUPPORTED,
                f"unsupported frontend protocol {major}.{minor}: server supports 3.0",
            )
        self._stage = _LOGGING_IN
        parameters = {name: body.string() for name in iter(body.string, "")}
        return frontend.StartupMessage(minor, parameters)

    def _drop(self, size: int) -> None:
        self._unwanted = max(size - len(self._buffer), 0)
        del self._buffer[:size]
