"""The values of `pgtypes`, encoded as Milvus's columns. `columns` goes the other way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from proxy.catalog.schema import DYNAMIC_FIELD, Field, Storage
from proxy.milvus.protos import Message, field_head, schema_pb
from proxy.milvus.translate.columns import SPARSE_ENTRY
from proxy.milvus.translate.schemas import DATA_TYPES
from proxy.pgtypes import SPARSEVEC, Style


def fill_field(data: Message, field: Field, values: Sequence[Any]) -> None:
    data.field_name, data.type = field.name, DATA_TYPES[field.storage]
    data.is_dynamic = field.name == DYNAMIC_FIELD
    if field.nullable or field.stored_default:
        data.valid_data.extend([each is not None for each in values])
        values = [each for each in values if each is not None]
    if field.storage is Storage.SPARSE_FLOAT_VECTOR:
        _fill_sparse(data.vectors, values)
    elif field.storage.is_vector:
        data.vectors.dim = field.dimension
        _fill_dense(data.vectors, field.storage, values)
    elif field.element:
        arrays = data.scalars.array_data
        arrays.element_type = DATA_TYPES[field.element]
        for items in values:
            _fill_scalars(arrays.data.add(), field.element, items)
    else:
        _fill_scalars(data.scalars, field.storage, values)


def _fill_scalars(scalars: Message, storage: Storage, values: Sequence[Any]) -> None:
    slot, write = getattr(scalars, storage.row.slot), storage.row.write
    slot.SetInParent()
    slot.data.extend(list(map(write, values)) if write else values)


def _fill_dense(vectors: Message, storage: Storage, values: Sequence[Any]) -> None:
    if storage is Storage.FLOAT_VECTOR:
        # On the wire, packed floats are these very bytes behind a tag and a length.
        size = len(values[0]) * len(values) if values else 0
        head = field_head(schema_pb.FloatArray.DATA_FIELD_NUMBER, size)
        vectors.float_vector.MergeFromString(b"".join([head, *values]))
        return
    row = storage.row
    data = b"".join(map(row.write, values) if row.write else values)
    if row.narrowing and row.narrowing.widen:
        narrow = row.narrowing.narrow(np.frombuffer(data, "<f4"))
        assert narrow is not None  # the column's checks have seen to that
        data = narrow.tobytes()
    setattr(vectors, row.slot, data)


def _fill_sparse(vectors: Message, values: Sequence[Any]) -> None:
    sparse = vectors.sparse_float_vector
    sparse.SetInParent()
    for value in values:
        vector = SPARSEVEC.input(value, Style()) if isinstance(value, str) else value
        sparse.contents.append(sparse_bytes(vector))
        sparse.dim = max(sparse.dim, vector.indices[-1] + 1 if vector.indices else 0)
    vectors.dim = sparse.dim


def sparse_bytes(vector: Sparse) -> bytes:
    return np.array(list(zip(vector.indices, vector.values, strict=True)), SPARSE_ENTRY).tobytes()
