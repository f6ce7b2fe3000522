"""HTTP/2's frames (RFC 9113), header blocks (RFC 7541) and gRPC's statuses, without I/O."""

from collections.abc import Mapping
from enum import IntEnum
from struct import Struct
from urllib.parse import unquote

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, _, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE = range(9)
CONTINUATION = 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITY = 0x01, 0x01, 0x04, 0x08, 0x20
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 2, 3, 4
CANCEL = (8).to_bytes(4)

MAX_NUMBER = 2**31 - 1  # of a stream, and of bytes in a window
FIRST_WINDOW = 65_535
FRAME_BYTES = 16_384  # every peer takes this much, and Go's gRPC never sends more
MAX_HEADER_BYTES = 1 << 20
_KNOWN_BLOCKS = 16

HEAD = Struct("!IBI")  # length and type, flags, stream
HEAD_BYTES = HEAD.size
SETTING = Struct("!HI")
NUMBER = Struct("!I")
_GOAWAY = Struct("!II")


class ProtocolError(Exception):
    pass


def frame(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def header_frames(stream: int, block: bytes) -> bytes:
    kind, frames = HEADERS, b""
    while len(block) > FRAME_BYTES:
        frames += frame(kind, 0, stream, block[:FRAME_BYTES])
        kind, block = CONTINUATION, block[FRAME_BYTES:]
    return frames + frame(kind, END_HEADERS, stream, block)


def unpadded(payload: memoryview) -> memoryview:
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame is shorter than its padding")
    return payload[1 : len(payload) - payload[0]]


def header_block(headers: Mapping[str, str]) -> bytes:
    """Headers in HPACK. They use no table, so any call on any connection can send them."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode(map(hpack.NeverIndexedHeaderTuple, headers, headers.values()), False)


class HeaderReader:
    """Decodes header blocks, and remembers the few that a server repeats while its table stays."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._known: dict[bytes, dict[str, str]] = {}

    def read(self, block: bytes) -> dict[str, str]:
        if (headers := self._known.get(block)) is not None:
            return headers
        table = self._table()
        try:
            pairs = self._decoder.decode(block, raw=True)
        except hpack.HPACKError:
            raise ProtocolError("its headers cannot be decoded") from None
        headers = {str(name, "latin-1"): str(value, "utf-8", "replace") for name, value in pairs}
        if self._table() == table and len(self._known) < _KNOWN_BLOCKS:
            self._known[block] = headers
        else:
            self._known.clear()
        return headers

    def _table(self) -> tuple[object, ...]:
        return self._decoder.header_table_size, *self._decoder.header_table.dynamic_entries


PREFIX_BYTES = 5  # of a message: whether it is compressed, and its length


class Code(IntEnum):
    """The codes that we tell apart. A server may send others."""

    CANCELLED = 1
    UNKNOWN = 2
    DEADLINE_EXCEEDED = 4
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class RpcError(Exception):
    """A failed call. If it is `unprocessed`, no handler on the server has seen the request."""

    def __init__(self, code: int, details: str, *, unprocessed: bool = False) -> None:
        super().__init__(details)
        self.code = code
        self.unprocessed = unprocessed


_HTTP_CODES = {
    "400": Code.INTERNAL,
    "401": Code.UNAUTHENTICATED,
    "403": Code.PERMISSION_DENIED,
    "404": Code.UNIMPLEMENTED,
    **dict.fromkeys(("502", "503", "504"), Code.UNAVAILABLE),
}
# A gateway's refusals, in the words that a gRPC server or Milvus has for the same.
_HTTP_LIMITS = {"413": "received message larger than max", "429": "rate limit exceeded"}
_REFUSED_STREAM = 7
_RESET_CODES = {
    8: Code.CANCELLED,
    11: Code.RESOURCE_EXHAUSTED,  # ENHANCE_YOUR_CALM
    12: Code.PERMISSION_DENIED,  # INADEQUATE_SECURITY
}


def reset_error(reason: int) -> RpcError:
    code = _RESET_CODES.get(reason, Code.UNAVAILABLE)
    details = f"the call was reset (code {reason})"
    return RpcError(code, details, unprocessed=reason == _REFUSED_STREAM)


def goaway(payload: memoryview) -> tuple[int, str]:
    """The last stream that the server may process, and why it takes no more."""
    last, code = _GOAWAY.unpack_from(payload)
    said = ascii(str(payload[_GOAWAY.size :][:200], "utf-8", "replace"))[1:-1]
    reason = ", ".join(filter(None, [f"code {code}" if code else "", said]))
    return last & MAX_NUMBER, "the server is going away" + (f" ({reason})" if reason else "")


def outcome(headers: Mapping[str, str], body: bytes) -> memoryview | RpcError:
    """The one message of a finished call. `headers` include the trailers."""
    status = headers.get("grpc-status")
    if status is None:
        http = headers.get(":status", "none")
        if limit := _HTTP_LIMITS.get(http):
            return RpcError(Code.RESOURCE_EXHAUSTED, f"{limit} (HTTP status {http})")
        return RpcError(
            _HTTP_CODES.get(http, Code.UNKNOWN), f"the answer is not gRPC (HTTP status {http})"
        )
    if status != "0":
        details = unquote(headers.get("grpc-message", "")) or f"gRPC status {status}"
        return RpcError(int(status) if status.isdecimal() else Code.UNKNOWN, details)
    if int.from_bytes(body[:PREFIX_BYTES]) != len(body) - PREFIX_BYTES:
        return RpcError(Code.INTERNAL, "the answer is not one whole, uncompressed message")
    return memoryview(body)[PREFIX_BYTES:]
