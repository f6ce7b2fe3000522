"""Milvus's columns, decoded into the values of `pgtypes`."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from proxy.catalog.column_types import read_time
from proxy.catalog.schema import DYNAMIC_FIELD, Collection, Field, Storage
from proxy.errors import SchemaChanged
from proxy.milvus.protos import Message, schema_pb
from proxy.milvus.translate.schemas import DATA_TYPES
from proxy.pgtypes import Bits, Sparse, Texts, stored_jsonb
from proxy.pgtypes.arrays import NUMBER_CODES

SPARSE_ENTRY = np.dtype([("index", "<u4"), ("value", "<f4")])

_NUMBERS = frozenset(each for each in Storage if each.row.type in NUMBER_CODES)
_WORTH_PACKING = 128  # values
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw] | None).decode


def numbers(repeated: Sequence[Any]) -> Sequence[Any]:
    """Protobuf's numbers, such that DataRows can be built without a Python object for each."""
    return np.asarray(repeated).data if len(repeated) > _WORTH_PACKING else repeated


def _strings(message: Message) -> Sequence[str]:
    """Protobuf's strings, such that DataRows can be built without decoding them."""
    strings: Sequence[str] = message.data
    if len(strings) <= _WORTH_PACKING:
        return strings
    serialised = message.SerializeToString()  # an array of bytes has the same form
    encoded = schema_pb.BytesArray.FromString(serialised).data
    has_nul = b"\0" in serialised and b"\0" in b"".join(encoded)  # it may be only a length
    return strings if has_nul else Texts(encoded)


def _scalars(message: Message) -> Sequence[Any]:
    slot = message.WhichOneof("data")
    return getattr(message, slot).data if slot else ()


def _packed(vectors: Message, storage: Storage) -> bytes:
    """The vectors of all rows, end to end, as `pgtypes` has them."""
    if storage is Storage.FLOAT_VECTOR:
        # Packed floats end the serialised message, where they are little-endian float32 already.
        serialised: bytes = vectors.float_vector.SerializeToString()
        return serialised[len(serialised) - 4 * len(vectors.float_vector.data) :]
    data: bytes = getattr(vectors, storage.row.slot)
    narrowing = storage.row.narrowing
    return narrowing.widen(data).tobytes() if narrowing and narrowing.widen else data


def _sparse(raw: bytes, field: Field) -> Sparse | str:
    entries = np.sort(np.frombuffer(raw, SPARSE_ENTRY), order="index")
    indices, values = entries["index"].tolist(), entries["value"]
    if field.dimension:
        return Sparse(tuple(indices), tuple(values.tolist()), field.dimension)
    members = (f'"{index}":{value!s}' for index, value in zip(indices, values, strict=True))
    return stored_jsonb("{" + ",".join(members) + "}")


def _json(raw: bytes, _: Field) -> str:
    return stored_jsonb(raw.decode() or "{}")


def _dynamic_key(raw: bytes, field: Field) -> str | None:
    value = (_split_object(raw or b"{}") or {}).get(field.name)
    return None if value is None else stored_jsonb(bytes(value).decode())


_CONVERSIONS: dict[Storage, Callable[[Any, Field], Any]] = {
    Storage.JSON: _json,
    Storage.ARRAY: lambda raw, _: list(_scalars(raw)),
    Storage.TIMESTAMPTZ: lambda raw, _: read_time(raw),
    Storage.BINARY_VECTOR: lambda raw, _: Bits(8 * len(raw), raw),
    Storage.SPARSE_FLOAT_VECTOR: _sparse,
}


def stored_name(field: Field) -> str:
    """The field to ask for. Milvus would read a dynamic key's own name as a pattern or a path."""
    return DYNAMIC_FIELD if field.dynamic else field.name


class ReplyColumn:
    """One field of a reply. Values are decoded only when a slice is taken."""

    def __init__(self, field: Field, raw: Sequence[Any], valid: Sequence[bool] = ()) -> None:
        if len(raw) < len(valid):  # some versions send nothing in the place of a NULL
            present = iter(raw)
            raw = [next(present) if each else None for each in valid]
        self._field, self._raw, self._valid = field, raw, valid
        self._convert = _dynamic_key if field.dynamic else _CONVERSIONS.get(field.storage)

    def __len__(self) -> int:
        return len(self._raw)

    def __getitem__(self, rows: slice) -> Sequence[Any]:
        values, convert = self._raw[rows], self._convert
        if self._valid:
            pairs = zip(values, self._valid[rows], strict=True)
            values = [value if valid else None for value, valid in pairs]
        if convert is None:
            return values
        return [None if value is None else convert(value, self._field) for value in values]


def column_of(
    collection: Collection, field: Field, data: Message | None
) -> ReplyColumn | Sequence[Any]:
    storage = Storage.JSON if field.dynamic else field.storage
    if data is None or data.type != DATA_TYPES[storage]:
        raise SchemaChanged(collection.name)
    if not storage.is_vector:
        scalars = data.scalars
        values, valid = _scalars(scalars), data.valid_data or scalars.valid_data
        if storage in _CONVERSIONS or (valid and not all(valid[:])):
            return ReplyColumn(field, values, valid)
        if storage is Storage.VARCHAR:
            return _strings(scalars.string_data)
        return numbers(values) if storage in _NUMBERS else values
    vectors = data.vectors
    valid = data.valid_data or vectors.valid_data
    if storage is Storage.SPARSE_FLOAT_VECTOR:
        return ReplyColumn(field, vectors.sparse_float_vector.contents, valid)
    packed, width = _packed(vectors, storage), (field.dimension or 0) * storage.element_bits() // 8
    if packed and vectors.dim != field.dimension:
        raise SchemaChanged(collection.name)
    rows = [packed[start : start + width] for start in range(0, len(packed), width)]
    return ReplyColumn(field, rows, valid)
