"""Binary vectors on their way in. The companion sends pgvector's form, but cannot receive it."""

from collections.abc import Sequence

from proxy.companion import link
from proxy.pgtypes import HALFVEC, SPARSEVEC, VECTOR, PgType, Style, array_of
from proxy.wire import BodyReader

_SCALARS = {each.oid: each for each in (VECTOR, HALFVEC, SPARSEVEC)}
_TYPES = _SCALARS | {each.oid: each for each in map(array_of, _SCALARS.values())}


def convert_arguments(
    oids: Sequence[int], arguments: Sequence[bytes | None], binary: Sequence[bool]
) -> tuple[list[bytes | None], list[bool]]:
    """The same arguments and formats, with vectors and their arrays as text."""
    values = list(arguments)
    formats = list(binary) * (len(values) if len(binary) == 1 else 1)
    for place, (oid, value, is_binary) in enumerate(zip(oids, values, formats, strict=False)):
        if is_binary and oid in _TYPES:
            values[place], formats[place] = _as_text(_TYPES[oid], value), False
    return values, formats


def convert_rows(oids: Sequence[int], chunk: bytes) -> bytes:
    """The same rows of binary COPY, with vectors as canonical text."""
    if _SCALARS.keys().isdisjoint(oids):
        return chunk
    reader, rows, left = BodyReader("CopyData", chunk), [], len(chunk)
    while left:
        values = [reader.value() for _ in range(reader.uint16())]
        left -= 2 + sum(4 + len(value or b"") for value in values)
        pairs = zip(oids, values, strict=True)
        rows.append([_as_text(_SCALARS[oid], v) if oid in _SCALARS else v for oid, v in pairs])
    return b"".join(map(link.row, rows))


def _as_text(kind: PgType, value: bytes | None) -> bytes | None:
    return None if value is None else kind.output(kind.receive(value), Style())
