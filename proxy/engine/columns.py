"""Milvus's FieldData messages to Arrow columns, checked as a server checks them, and back."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pymilvus.grpc_gen import schema_pb2 as types

from proxy.engine import lite
from proxy.engine.calls import Message, Refusal
from proxy.engine.schema import DENSE, DYNAMIC, SPARSE, Field, Schema
from proxy.engine.segments import Snapshot, matrix_of
from proxy.engine.storage import dense_column
from proxy.engine.terms import ENTRY, unpacked

_SLOTS = {
    types.Bool: "bool_data",
    **dict.fromkeys((types.Int8, types.Int16, types.Int32), "int_data"),
    types.Int64: "long_data",
    types.Float: "float_data",
    types.Double: "double_data",
    types.VarChar: "string_data",
    types.JSON: "json_data",
    types.Geometry: "geometry_wkt_data",
    types.Timestamptz: "string_data",
}
# The slot of the vectors that travel as bytes, and the type of one number there.
_PACKED = {
    types.Float16Vector: ("float16_vector", "<f2"),
    types.BFloat16Vector: ("bfloat16_vector", "<u2"),
    types.Int8Vector: ("int8_vector", "i1"),
    types.BinaryVector: ("binary_vector", "u1"),
}
_check_json = msgspec.json.Decoder(msgspec.Raw).decode
members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def floats_of(field: Field, packed: bytes) -> np.ndarray:
    """Vectors in the bytes of their type, as rows of float32."""
    kind = np.dtype(_PACKED[field.type][1] if field.type in _PACKED else "<f4")
    if len(packed) % (kind.itemsize * field.width):
        raise Refusal(f"vector dimension mismatch in field {field.name}")
    numbers = np.frombuffer(packed, kind)
    if field.type == types.BFloat16Vector:
        numbers = (numbers.astype("<u4") << 16).view("<f4")
    if not np.isfinite(numbers).all():
        raise Refusal(f"a vector of field {field.name} has a value that is NaN or infinity")
    return numbers.astype("<f4", copy=False).reshape(-1, field.width)


def sparse_column(field: Field, vectors: Sequence[bytes]) -> pa.Array:
    if any(len(each) % ENTRY.itemsize for each in vectors):
        raise Refusal(f"invalid data length in a sparse vector of field {field.name}")
    column = pa.array(vectors, pa.binary())
    weights = unpacked(column)[0]["weight"]
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise Refusal(f"a sparse vector of field {field.name} has a negative or infinite value")
    return column


def decode(schema: Schema, field: Field, data: Message, size: int, timezone: str) -> pa.Array:
    if data.type != field.type:
        given, wanted = (types.DataType.Name(each) for each in (data.type, field.type))
        raise Refusal(f"field {field.name} is of type {wanted}, not {given}")
    kind = schema.arrow.field(field.name).type
    try:
        column = _values(field, data, kind, timezone)
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise Refusal(f"invalid value in field {field.name}: {error}") from None
    inner = data.vectors if field.is_vector else data.scalars
    valid = np.array(data.valid_data or inner.valid_data, bool)
    if len(valid) == size and not valid.all() and len(column) in (size, valid.sum()):
        places = np.arange(size) if len(column) == size else np.cumsum(valid) - 1
        column = column.take(pa.array(places, mask=~valid))
        if field.default is not None:
            column = column.fill_null(pa.scalar(field.default, kind))
        elif not field.nullable:
            raise Refusal(f"field {field.name} is not nullable")
    if len(column) != size or len(valid) not in (0, size):
        raise Refusal(f"field {field.name} has {len(column)} rows, and num_rows is {size}")
    return column


def _values(field: Field, data: Message, kind: pa.DataType, timezone: str) -> pa.Array:
    if field.type == SPARSE:
        return sparse_column(field, data.vectors.sparse_float_vector.contents[:])
    if field.type in DENSE:
        vectors, bits = data.vectors, 8 if field.type == types.BinaryVector else 1
        if field.type in _PACKED:
            packed = getattr(vectors, _PACKED[field.type][0])
        else:
            packed = np.asarray(vectors.float_vector.data, "<f4").tobytes()
        if packed and vectors.dim != field.width * bits:
            raise ValueError(f"its dim is {field.width * bits}, not {vectors.dim}")
        return dense_column(floats_of(field, packed))
    if field.type == types.Array:
        rows = [_scalars(each) for each in data.scalars.array_data.data]
        if field.max_capacity and max(map(len, rows), default=0) > field.max_capacity:
            raise ValueError(f"an array exceeds max capacity {field.max_capacity}")
        column = pa.array(rows, kind)
        _check_lengths(field, column.values)
        return column
    values = _scalars(data.scalars)
    if field.type == types.Timestamptz:
        values = [lite.parse_timestamptz(each or 0, timezone) for each in values]
    elif field.type == types.JSON:
        values = [each or b"{}" for each in values]
        for each in values:
            (members if field.name == DYNAMIC else _check_json)(each)
    elif field.type == types.Geometry:
        for each in filter(None, values):
            lite.validate_geometry_wkt(each)
    column = pa.array(values, kind)
    _check_lengths(field, column)
    return column


def _scalars(message: Message) -> list[Any]:
    slot = message.WhichOneof("data")
    return getattr(message, slot).data[:] if slot else []


def _check_lengths(field: Field, strings: pa.Array) -> None:
    if field.max_length and strings.type == pa.string():
        longest = pc.max(pc.binary_length(strings)).as_py() or 0
        if longest > field.max_length:
            raise ValueError(f"length {longest} exceeds max length {field.max_length}")


def encode(data: Message, field: Field, column: pa.Array) -> None:
    data.field_name, data.type, data.is_dynamic = field.name, field.type, field.name == DYNAMIC
    if column.null_count:
        data.valid_data.extend(column.is_valid().tolist())
    if field.is_vector:
        _encode_vectors(data.vectors, field, column.drop_null() if column.null_count else column)
    elif field.type == types.Array:
        arrays, slot = data.scalars.array_data, _SLOTS[field.element]
        arrays.element_type = field.element
        for items in column.tolist():
            _extend(arrays.data.add(), slot, items or ())
    elif field.type == types.Timestamptz:
        times = column.view(pa.int64()).tolist()
        _extend(data.scalars, "string_data", [lite.micros_to_iso_z(each or 0) for each in times])
    else:
        if field.type == types.JSON:
            column = column.view(pa.binary())
        if column.null_count:
            blank = b"" if field.type == types.JSON else "" if column.type == pa.string() else 0
            column = column.fill_null(pa.scalar(blank).cast(column.type))
        _extend(data.scalars, _SLOTS[field.type], column.tolist())


def _extend(scalars: Message, slot: str, values: Sequence[Any]) -> None:
    getattr(scalars, slot).SetInParent()
    getattr(scalars, slot).data.extend(values)


def _encode_vectors(vectors: Message, field: Field, column: pa.Array) -> None:
    if field.type == SPARSE:
        sparse = vectors.sparse_float_vector
        sparse.contents.extend(column.tolist())
        vectors.dim = sparse.dim = int(unpacked(column)[0]["term"].max(initial=0)) + 1
        return
    matrix = matrix_of(column)
    vectors.dim = field.width * (8 if field.type == types.BinaryVector else 1)
    if field.type == types.BFloat16Vector:
        matrix = matrix.view("<u4") >> 16
    if field.type in _PACKED:
        slot, kind = _PACKED[field.type]
        setattr(vectors, slot, matrix.astype(kind).tobytes())
    else:
        # Packed floats are on the wire just what a field of bytes with the same number is.
        same = types.BytesArray(data=[matrix.tobytes()])
        vectors.float_vector.MergeFromString(same.SerializeToString())


class Outputs:
    """The fields and dynamic keys that a read asks for."""

    def __init__(self, schema: Schema, asked: Sequence[str]) -> None:
        fields, names = schema.fields, list(asked)
        if "*" in names:
            names = [name for name in (*fields, *names) if name != "*" and name not in schema.bm25]
        self.names = list(dict.fromkeys(names))
        if hidden := schema.bm25.keys() & names:
            raise Refusal(f"not allowed to retrieve raw data of field {min(hidden)}")
        keys = [name for name in self.names if name not in fields and DYNAMIC in fields]
        self._fields = [schema.field(name) for name in self.names if name not in keys]
        self._keys = [] if DYNAMIC in names else keys
        if self._keys:
            self._fields.append(fields[DYNAMIC])

    def fill(self, fields_data: Message, snapshot: Snapshot, addresses: np.ndarray) -> None:
        if not self._fields:
            return
        rows = snapshot.take(addresses, [each.name for each in self._fields])
        for field, column in zip(self._fields, rows.columns, strict=True):
            if field.name == DYNAMIC and self._keys:
                column = pa.array(map(self._chosen, column.tolist()), pa.string())
            encode(fields_data.add(), field, column)

    def _chosen(self, text: str) -> bytes:
        found = members(text)
        return msgspec.json.encode({key: found[key] for key in self._keys if key in found})


def fill_keys(ids: Message, key: Field, keys: Sequence[Any]) -> None:
    _extend(ids, "str_id" if key.type == types.VarChar else "int_id", keys)
