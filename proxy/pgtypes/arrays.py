"""Arrays of one dimension."""

import re
import struct
from functools import cache
from typing import Any

import msgspec
import numpy as np

from proxy.errors import SqlError, State, not_supported
from proxy.pgtypes.base import SPACE, PgType, Style, invalid_binary, quoted, unpack
from proxy.pgtypes.numbers import FLOAT4, FLOAT8, INT2, INT4, INT8
from proxy.pgtypes.strings import TEXT, UNKNOWN

# The OID of each array type, by the name of its element.
_ARRAY_OIDS = {
    "bool": 1000,
    "bytea": 1001,
    "name": 1003,
    "int2": 1005,
    "int4": 1007,
    "text": 1009,
    "bpchar": 1014,
    "varchar": 1015,
    "int8": 1016,
    "float4": 1021,
    "float8": 1022,
    "oid": 1028,
    "timestamp": 1115,
    "date": 1182,
    "timestamptz": 1185,
    "interval": 1187,
    "numeric": 1231,
    "bit": 1561,
    "varbit": 1563,
    "uuid": 2951,
    "json": 199,
    "jsonb": 3807,
    "vector": 16387,
    "halfvec": 16388,
    "sparsevec": 16389,
}
NUMBER_CODES = {INT2: "h", INT4: "i", INT8: "q", FLOAT4: "f", FLOAT8: "d"}  # struct's and numpy's
_CELLS = {
    each: np.dtype([("size", "V4"), ("value", f">{code}")]) for each, code in NUMBER_CODES.items()
}
_JSON_NUMBERS = msgspec.json.Decoder(list[float])
_MINUS_ZERO = re.compile(r"-0(?![.\d])")  # which the decoder takes for the integer 0
NULL_CELL = b"\xff\xff\xff\xff"
_ITEM = re.compile(
    r"""\s*+ (?: " ((?:[^"\\]++|\\.)*+) " | ((?:\s*+(?:[^\s"\\{},]++|\\.))++) ) \s*+ (,|\}\Z)""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_NEEDS_QUOTES = re.compile(rb'[\s"\\{},]|\A(?:null)?\Z', re.IGNORECASE)
_OTHER_SHAPE = re.compile(r"\{\s*\{|\[[-+0-9]+:[-+0-9]+\][=\[]")


def _unsupported_shape() -> SqlError:
    return not_supported(
        "nested arrays and arrays with explicit bounds are not supported",
        hint="Pass one flat list.",
    )


def split_array(text: str) -> list[str | None]:
    """The items of an array literal."""
    bare = text.strip(SPACE)
    if _OTHER_SHAPE.match(bare):
        raise _unsupported_shape()
    items: list[str | None] = []
    if bare.startswith("{"):
        if bare[1:].lstrip(SPACE) == "}":
            return items
        at = 1
        while match := _ITEM.match(bare, at):
            item = match[2] or match[1]
            is_null = match[2] and item.lower() == "null"
            items.append(None if is_null else _ESCAPE.sub(r"\1", item) if "\\" in item else item)
            if match[3] == "}":
                return items
            at = match.end()
    raise SqlError(State.INVALID_TEXT_REPRESENTATION, f"malformed array literal: {quoted(text)}")


def read_plain_numbers(body: str) -> list[float] | None:
    """Comma-separated numbers in bulk, or None if one is not spelt as in JSON (.5, NaN, "1")."""
    try:
        numbers = _JSON_NUMBERS.decode(f"[{body}]")
    except msgspec.DecodeError:
        return None
    return numbers if all(numbers) or not _MINUS_ZERO.search(body) else None


def _read_floats(text: str, element: PgType, style: Style) -> list[float] | None:
    """An array of floats in bulk, as a vector is, or None if one is not spelt as in JSON.

    Only the numbers that a double may misrepresent are read again one by one: zeros, which may
    have underflowed or lost a sign, and float4s that are extreme or halfway between two.
    """
    if text[:1] + text[-1:] != "{}":
        return None
    try:
        numbers = _JSON_NUMBERS.decode(f"[{text[1:-1]}]")
    except msgspec.DecodeError:
        return None
    if element is FLOAT4:
        doubles = np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers))
        sizes, is_halfway = abs(doubles), doubles.view("u8") << 35 == 1 << 63
        is_doubtful = is_halfway | (sizes < 1e-37) | (sizes > 1e38)
        doubtful = is_doubtful.nonzero()[0].tolist()
        numbers = np.where(is_doubtful, 0, doubles).astype("f4").tolist()
    else:
        doubtful = [] if all(numbers) else [i for i, each in enumerate(numbers) if not each]
    items = text[1:-1].split(",", doubtful[-1] + 1) if doubtful else []
    for place in doubtful:
        numbers[place] = element.input(items[place].strip(SPACE), style)
    return numbers


def _receive_items(data: bytes, count: int, element: PgType) -> list[Any]:
    if element in _CELLS and len(data) == count * (4 + element.size):
        cells = np.frombuffer(data, _CELLS[element])
        if cells["size"].tobytes() == element.size.to_bytes(4) * count:
            numbers: list[Any] = cells["value"].tolist()
            return numbers
    items: list[Any] = []
    at = 0
    for _ in range(count):
        length = int.from_bytes(data[at : at + 4], signed=True)
        at += 4 + max(length, 0)
        if length < -1 or at > len(data):
            raise invalid_binary("array")
        items.append(None if length < 0 else element.receive(data[at - length : at]))
    if at != len(data):
        raise invalid_binary("array")
    return items


def _quote(item: bytes) -> bytes:
    if _NEEDS_QUOTES.search(item):
        return b'"%b"' % item.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    return item


def array_of(element: PgType) -> PgType:
    """The array type of `element`. Unknown items are text, as in ARRAY['a']."""
    if element.element:
        raise not_supported("nested arrays are not supported")
    return _array_type(TEXT if element is UNKNOWN else element)


@cache  # types are compared by identity
def _array_type(element: PgType) -> PgType:
    oid, label = _ARRAY_OIDS[element.name], f"{element.label}[]"

    def read(text: str, style: Style) -> list[Any]:
        if element in (FLOAT4, FLOAT8) and (numbers := _read_floats(text, element, style)):
            return numbers
        return [None if item is None else element.input(item, style) for item in split_array(text)]

    def write(values: list[Any], style: Style) -> bytes:
        items = (b"NULL" if v is None else _quote(element.output(v, style)) for v in values)
        return b"{%b}" % b",".join(items)

    def receive(data: bytes) -> list[Any]:
        dimensions, flags, element_oid = unpack(">iII", data[:12], label)
        if dimensions < 0 or flags > 1:
            raise invalid_binary(label)
        if element_oid != element.oid:
            message = f"binary data has array element type {element_oid} instead of {element.oid}"
            raise SqlError(State.DATATYPE_MISMATCH, message)
        if dimensions == 0:
            return _receive_items(data[12:], 0, element)
        count, lower_bound = unpack(">Ii", data[12:20], label)
        if dimensions > 1 or lower_bound not in (0, 1):  # some drivers count from 0
            raise _unsupported_shape()
        if count * 4 > len(data):
            raise invalid_binary(label)
        return _receive_items(data[20:], count, element)

    def send(values: list[Any]) -> bytes:
        if not values:
            return struct.pack(">iII", 0, 0, element.oid)
        header = struct.pack(">iIIIi", 1, None in values, element.oid, len(values), 1)
        items = (None if value is None else element.send(value) for value in values)
        return header + b"".join(NULL_CELL if i is None else len(i).to_bytes(4) + i for i in items)

    return PgType(oid, f"_{element.name}", label, -1, read, write, receive, send, element)
