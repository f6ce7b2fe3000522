"""The character types, uuid and bytea.

Milvus can store a NUL in text, and PostgreSQL cannot. A value keeps its NUL inside the proxy, so
that a row is written back as it was, and shows it as U+FFFD when it is encoded.
"""

import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from proxy.errors import SqlError, State
from proxy.pgtypes.base import PgType, Style, invalid_text, unpack

NUL_SHOWN = "\ufffd"
_NAME_BYTES = 63
_UUID = re.compile(r"(\{)?((?:[0-9a-fA-F]{4}-?){7}[0-9a-fA-F]{4})(?(1)\})")
_BYTEA_ESCAPE = re.compile(rb"\\(\\|[0-3][0-7][0-7])?")


class Texts(Sequence[str]):
    """A column of strings that stay in UTF-8 until one is read. It has no NULL or NUL."""

    def __init__(self, encoded: Sequence[bytes]) -> None:
        self.encoded = encoded

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitem__(self, index: Any) -> Any:
        found = self.encoded[index]
        return Texts(found) if isinstance(index, slice) else found.decode()

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self.encoded)


def _not_utf8(byte: int) -> SqlError:
    return SqlError(
        State.CHARACTER_NOT_IN_REPERTOIRE,
        f'invalid byte sequence for encoding "UTF8": 0x{byte:02x}',
        detail="PostgreSQL text cannot hold the NUL character." if byte == 0 else None,
    )


def decode_text(data: bytes) -> str:
    try:
        text = str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise _not_utf8(data[error.start]) from None
    if "\0" in text:
        raise _not_utf8(0)
    return text


def encode_text(text: str) -> bytes:
    return text.replace("\0", NUL_SHOWN).encode()


def encode_texts(texts: Sequence[str]) -> Sequence[bytes]:
    if type(texts) is Texts:
        return texts.encoded
    return list(map(encode_text if "\0" in "".join(texts) else str.encode, texts))


def _string_type(oid: int, name: str, label: str, size: int = -1) -> PgType:
    def read(text: str, _: Style) -> str:
        return text

    return PgType(oid, name, label, size, read, _write_text, decode_text, encode_text)


def _write_text(text: str, _: Style) -> bytes:
    return encode_text(text)


def _read_name(text: str, _: Style) -> str:
    return text.encode()[:_NAME_BYTES].decode(errors="ignore")


def _receive_name(data: bytes) -> str:
    if len(data) > _NAME_BYTES:
        raise SqlError(State.NAME_TOO_LONG, "identifier too long")
    return decode_text(data)


def _read_uuid(text: str, _: Style) -> str:
    if match := _UUID.fullmatch(text):
        return str(uuid.UUID(match[2]))
    raise invalid_text("uuid", text)


def _receive_uuid(data: bytes) -> str:
    return str(uuid.UUID(bytes=unpack("16s", data, "uuid")[0]))


def _send_uuid(text: str) -> bytes:
    return uuid.UUID(_read_uuid(text, Style())).bytes


def _read_bytea(text: str, _: Style) -> bytes:
    def unescape(match: re.Match[bytes]) -> bytes:
        if match[1] is None:
            raise invalid_text("bytea", text)
        return b"\\" if match[1] == b"\\" else bytes([int(match[1], 8)])

    if not text.startswith("\\x"):
        return _BYTEA_ESCAPE.sub(unescape, text.encode())
    try:
        return bytes.fromhex(text[2:])
    except ValueError:
        message = "invalid hexadecimal data for type bytea"
        raise SqlError(State.INVALID_PARAMETER_VALUE, message) from None


def _write_bytea(data: bytes, _: Style) -> bytes:
    return b"\\x" + data.hex().encode()


TEXT = _string_type(25, "text", "text")
VARCHAR = _string_type(1043, "varchar", "character varying")
BPCHAR = _string_type(1042, "bpchar", "character")
UNKNOWN = _string_type(705, "unknown", "unknown", -2)
NAME = PgType(19, "name", "name", 64, _read_name, _write_text, _receive_name, encode_text)
UUID = PgType(2950, "uuid", "uuid", 16, _read_uuid, _write_text, _receive_uuid, _send_uuid)
BYTEA = PgType(17, "bytea", "bytea", -1, _read_bytea, _write_bytea, bytes, bytes)

STRINGS = frozenset({TEXT, VARCHAR, BPCHAR, NAME, UNKNOWN})
