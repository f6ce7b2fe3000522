"""pgvector's sparsevec, which also reads Milvus's spellings."""

import re
import struct
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from proxy.errors import SqlError, State
from proxy.pgtypes.base import SPACE, PgType, Sparse, Style, invalid_binary, invalid_text, unpack
from proxy.pgtypes.floats import read_double, to_single, write_floats
from proxy.pgtypes.vectors import check_finite

MAX_SPARSE_DIMENSION = 1_000_000_000
_MILVUS_DIMENSION = 2**32 - 1
_MAX_ENTRIES = 100_000
_LITERAL = re.compile(r"\{([^{}]*+)\}(?:\s*+/\s*+([+-]?\d{1,20}))?", re.ASCII)
_ENTRY = re.compile(r'\s*+("?)([+-]?\d{1,20})\1\s*+:(.*)', re.ASCII | re.DOTALL)


def _check_sparse_size(count: int, dimension: int | None) -> None:
    if dimension is not None and dimension < 1:
        raise SqlError(State.DATA_EXCEPTION, "sparsevec must have at least 1 dimension")
    for size, limit, what in (
        (dimension or 0, MAX_SPARSE_DIMENSION, "dimensions"),
        (count, _MAX_ENTRIES, "non-zero elements"),
    ):
        if size > limit:
            message = f"sparsevec cannot have more than {limit} {what}"
            raise SqlError(State.PROGRAM_LIMIT_EXCEEDED, message)


def make_sparse(entries: Iterable[tuple[int, float]], dimension: int | None) -> Sparse:
    """Check and sort (index from 0, value) pairs, and drop the zeros."""
    ordered = sorted(entries)
    _check_sparse_size(len(ordered), dimension)
    if ordered and not 0 <= ordered[0][0] <= ordered[-1][0] < (dimension or _MILVUS_DIMENSION):
        raise SqlError(State.DATA_EXCEPTION, "sparsevec index out of bounds")
    if any(left[0] == right[0] for left, right in pairwise(ordered)):
        raise SqlError(State.DATA_EXCEPTION, "sparsevec indices must not contain duplicates")
    values = tuple(to_single(value) for _, value in ordered if value)
    check_finite(np.array(values), "sparsevec")
    return Sparse(tuple(index for index, value in ordered if value), values, dimension)


def _read_sparse(text: str, _: Style) -> Sparse:
    literal = _LITERAL.fullmatch(text.strip(SPACE))
    if not literal:
        raise invalid_text("sparsevec", text)
    dimension, first = (int(literal[2]), 1) if literal[2] else (None, 0)
    _check_sparse_size(text.count(":"), dimension)
    entries = []
    for item in literal[1].split(",") if literal[1].strip(SPACE) else ():
        entry = _ENTRY.fullmatch(item)
        if not entry:
            raise invalid_text("sparsevec", text)
        entries.append((int(entry[2]) - first, read_double(entry[3], "sparsevec")))
    return make_sparse(entries, dimension)


def _write_sparse(value: Sparse, _: Style) -> bytes:
    """pgvector's text form or, without a dimension, Milvus's. Either reads back the same."""
    first, suffix = (0, b"") if value.dimension is None else (1, b"/%d" % value.dimension)
    entries = zip(value.indices, write_floats(value.values, 4), strict=True)
    return b"{%b}%b" % (b",".join(b"%d:%b" % (i + first, text) for i, text in entries), suffix)


def _receive_sparse(data: bytes) -> Sparse:
    dimension, count, unused = unpack(">iIi", data[:12], "sparsevec")
    if unused or len(data) != 12 + 8 * count:
        raise invalid_binary("sparsevec")
    _check_sparse_size(count, dimension)
    numbers = struct.unpack_from(f">{count}i{count}f", data, 12)
    value = make_sparse(zip(numbers[:count], numbers[count:], strict=True), dimension)
    if value.indices != numbers[:count]:
        message = "binary sparsevec must have ascending indices and no zero values"
        raise SqlError(State.DATA_EXCEPTION, message)
    return value


def _send_sparse(value: Sparse) -> bytes:
    count, dimension = len(value.indices), value.dimension or MAX_SPARSE_DIMENSION
    if count and value.indices[-1] >= dimension:
        raise SqlError(
            State.PROGRAM_LIMIT_EXCEEDED,
            f"index {value.indices[-1]} does not fit in a binary sparsevec",
            hint="Ask for the value as text.",
        )
    return struct.pack(f">iIi{count}i{count}f", dimension, count, 0, *value.indices, *value.values)


SPARSEVEC = PgType(
    16386, "sparsevec", "sparsevec", -1, _read_sparse, _write_sparse, _receive_sparse, _send_sparse
)
