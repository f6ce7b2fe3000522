"""What clients send, under the names of PostgreSQL's manual."""

from dataclasses import dataclass, field
from typing import Self

from proxy.wire.reader import BodyReader


@dataclass(slots=True)
class Message:
    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls()


class SSLRequest(Message):
    pass


class GSSENCRequest(Message):
    pass


@dataclass(slots=True)
class CancelRequest(Message):
    pid: int
    key: bytes = field(repr=False)

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls(body.int32(), body.rest())


@dataclass(slots=True)
class StartupMessage(Message):
    minor_version: int
    parameters: dict[str, str]


@dataclass(slots=True)
class PasswordMessage(Message):
    """Any answer to a request for authentication. The login knows which it asked for."""

    data: bytes = field(repr=False)

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls(body.rest())


@dataclass(slots=True)
class SimpleQuery(Message):
    sql: str

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls(body.string())


@dataclass(slots=True)
class Parse(Message):
    name: str
    sql: str
    parameter_oids: tuple[int, ...]

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        name, sql = body.string(), body.string()
        return cls(name, sql, tuple([body.uint32() for _ in range(body.uint16())]))


@dataclass(slots=True)
class Bind(Message):
    """A list of formats may be empty (all text), hold one for all, or one for each."""

    portal: str
    statement: str
    binary_arguments: tuple[bool, ...]
    arguments: list[bytes | None]
    binary_results: tuple[bool, ...]

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        portal, statement, binary = body.string(), body.string(), _formats(body)
        return cls(portal, statement, binary, body.values(), _formats(body))


@dataclass(slots=True)
class _Addressed(Message):
    is_portal: bool
    name: str

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        kind = body.take(1)
        if kind not in (b"S", b"P"):
            raise body.invalid("it names neither a statement nor a portal")
        return cls(kind == b"P", body.string())


class Describe(_Addressed):
    pass


class Close(_Addressed):
    pass


@dataclass(slots=True)
class Execute(Message):
    portal: str
    max_rows: int  # 0 for all

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls(body.string(), max(body.int32(), 0))


class Flush(Message):
    pass


class Sync(Message):
    pass


class Terminate(Message):
    pass


@dataclass(slots=True)
class FunctionCall(Message):
    body: bytes

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls(body.rest())


@dataclass(slots=True)
class CopyData(Message):
    data: bytes

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls(body.rest())


class CopyDone(Message):
    pass


@dataclass(slots=True)
class CopyFail(Message):
    reason: str

    @classmethod
    def read(cls, body: BodyReader) -> Self:
        return cls(body.string())


def _formats(body: BodyReader) -> tuple[bool, ...]:
    codes = body.take(2 * body.uint16())
    if codes[::2].strip(b"\0") or codes.strip(b"\0\1"):
        raise body.invalid("a format is neither text nor binary")
    return tuple(map(bool, codes[1::2]))
