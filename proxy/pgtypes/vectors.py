"""pgvector's vector and halfvec. A value is the packed little-endian floats."""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proxy.errors import SqlError, State
from proxy.pgtypes.arrays import read_plain_numbers, split_array
from proxy.pgtypes.base import (
    SPACE,
    PgType,
    Style,
    invalid_binary,
    invalid_text,
    out_of_range,
    unpack,
)
from proxy.pgtypes.floats import read_double, write_floats

MAX_DIMENSIONS = 32_768  # Milvus's limit; pgvector stops at 16,000
_CODES = {"vector": "f", "halfvec": "e"}
_WIDTHS = {"vector": 4, "halfvec": 2}
_FINITE_TOPS = bytes(top for top in range(256) if top & 0x7C != 0x7C)


def check_dimensions(count: int, name: str) -> None:
    if count < 1:
        raise SqlError(State.DATA_EXCEPTION, f"{name} must have at least 1 dimension")
    if count > MAX_DIMENSIONS:
        message = f"{name} cannot have more than {MAX_DIMENSIONS} dimensions"
        raise SqlError(State.PROGRAM_LIMIT_EXCEEDED, message)


def check_finite(numbers: NDArray[Any], name: str) -> None:
    if not np.isfinite(numbers).all():
        what = "NaN" if np.isnan(numbers).any() else "infinite value"
        raise SqlError(State.DATA_EXCEPTION, f"{what} not allowed in {name}")


def check_no_nulls(numbers: Sequence[Any]) -> None:
    if None in numbers:
        raise SqlError(State.NULL_VALUE_NOT_ALLOWED, "array must not contain nulls")


def vector_array(value: bytes, name: str) -> NDArray[Any]:
    return np.frombuffer(value, f"<{_CODES[name]}")


def pack_vector(numbers: Sequence[Any], name: str) -> bytes:
    check_dimensions(len(numbers), name)
    try:
        value = struct.pack(f"<{len(numbers)}{_CODES[name]}", *numbers)
    except (OverflowError, struct.error):
        check_no_nulls(numbers)
        largest = max(filter(math.isfinite, numbers), key=abs)
        raise out_of_range(name, str(largest)) from None
    _check_packed(value, name)
    return value


def _check_packed(value: bytes, name: str) -> None:
    """Refuse NaN and infinity. Only a number whose top byte is nearly full can be either."""
    width = _WIDTHS[name]
    if value[width - 1 :: width].translate(None, _FINITE_TOPS):
        check_finite(vector_array(value, name), name)


def _swapped(data: bytes, width: int) -> bytes:
    numbers = array("I" if width == 4 else "H", data)
    numbers.byteswap()
    return numbers.tobytes()


def _read_numbers(text: str, name: str) -> Sequence[float | None]:
    bare = text.strip(SPACE)
    if len(bare) > MAX_DIMENSIONS:  # refuse a vast list before reading it
        check_dimensions(bare.count(",") + 1, name)
    brackets, body = bare[:1] + bare[-1:], bare[1:-1]
    if brackets not in ("[]", "{}"):
        raise invalid_text(name, text, 'Vector contents must be between "[" and "]".')
    if (numbers := read_plain_numbers(body)) is not None:
        return numbers
    if "[" in body:
        raise SqlError(
            State.INVALID_TEXT_REPRESENTATION,
            f"a nested list is not a {name}",
            hint="Pass one flat list of numbers, such as [1,2,3].",
        )
    items = body.split(",") if brackets == "[]" else split_array(bare)
    return [None if item is None else read_double(item, name) for item in items]


def _vector_type(oid: int, name: str) -> PgType:
    width = _WIDTHS[name]

    def read(text: str, _: Style) -> bytes:
        return pack_vector(_read_numbers(text, name), name)

    def write(value: bytes, _: Style) -> bytes:
        return b"[%b]" % b",".join(write_floats(vector_array(value, name), 4))

    def receive(data: bytes) -> bytes:
        count, unused = unpack(">HH", data[:4], name)
        if unused or len(data) != 4 + count * width:
            raise invalid_binary(name)
        check_dimensions(count, name)
        value = _swapped(data[4:], width)
        _check_packed(value, name)
        return value

    def send(value: bytes) -> bytes:
        return struct.pack(">HH", len(value) // width, 0) + _swapped(value, width)

    return PgType(oid, name, name, -1, read, write, receive, send)


VECTOR = _vector_type(16384, "vector")
HALFVEC = _vector_type(16385, "halfvec")
