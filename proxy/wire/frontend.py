"""What clients send, under the names of PostgreSQL's manual."""

from collections.abc import Callable
from typing import ClassVar, Self

from msgspec import Struct

from proxy.wire.reader import BodyReader


def _formats(body: BodyReader) -> tuple[bool, ...]:
    codes = body.take(2 * body.uint16())
    if codes[::2].strip(b"\0") or codes.strip(b"\0\1"):
        raise body.invalid("a format is neither text nor binary")
    return tuple(map(bool, codes[1::2]))


def _oids(body: BodyReader) -> tuple[int, ...]:
    return tuple([body.uint32() for _ in range(body.uint16())])


def _is_portal(body: BodyReader) -> bool:
    kind = body.take(1)
    if kind not in (b"S", b"P"):
        raise body.invalid("it names neither a statement nor a portal")
    return kind == b"P"


class Message(Struct):
    layout: ClassVar[tuple[Callable[[BodyReader], object], ...]] = ()  # reads each field in turn

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls(*[read(body) for read in cls.layout])


class SSLRequest(Message):
    pass


class GSSENCRequest(Message):
    pass


class CancelRequest(Message):
    pid: int
    key: bytes
    layout = BodyReader.int32, BodyReader.rest
    __repr__ = object.__repr__  # the key is a secret


class StartupMessage(Message):
    minor_version: int
    parameters: dict[str, str]


class PasswordMessage(Message):
    """Any answer to a request for authentication. The login knows which it asked for."""

    data: bytes
    layout = (BodyReader.rest,)
    __repr__ = object.__repr__  # the data is a secret


class SimpleQuery(Message):
    sql: str
    layout = (BodyReader.string,)


class Parse(Message):
    name: str
    sql: str
    parameter_oids: tuple[int, ...]
    layout = BodyReader.string, BodyReader.string, _oids


class Bind(Message):
    """Arguments for a statement. A list of formats has none (all text), one for all, or all."""

    portal: str
    statement: str
    binary_arguments: tuple[bool, ...]
    arguments: list[bytes | None]
    binary_results: tuple[bool, ...]
    layout = BodyReader.string, BodyReader.string, _formats, BodyReader.values, _formats


class Describe(Message):
    is_portal: bool
    name: str
    layout = _is_portal, BodyReader.string


class Close(Message):
    is_portal: bool
    name: str
    layout = _is_portal, BodyReader.string


class Execute(Message):
    portal: str
    max_rows: int  # 0 for all
    layout = BodyReader.string, lambda body: max(body.int32(), 0)


class Flush(Message):
    pass


class Sync(Message):
    pass


class Terminate(Message):
    pass


class FunctionCall(Message):
    body: bytes
    layout = (BodyReader.rest,)


class CopyData(Message):
    data: bytes
    layout = (BodyReader.rest,)


class CopyDone(Message):
    pass


class CopyFail(Message):
    reason: str
    layout = (BodyReader.string,)
