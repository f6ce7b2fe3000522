"""Which Milvus field holds a column of which type."""

from dataclasses import replace

from proxy import pgtypes as pg
from proxy.catalog.capabilities import Capabilities
from proxy.catalog.schema import Field, Storage
from proxy.errors import SqlError, State, cannot_keep, suggest
from sqlparse_ext.expressions import TypeName

MAX_STRING_BYTES = 65_535
MAX_ARRAY_ITEMS = 4096
_UUID_LENGTH = 36
_BYTES_PER_CHARACTER = 4

# The first name for a pair is the one that SHOW CREATE TABLE writes.
TYPES = {
    "boolean": (pg.BOOL, Storage.BOOL),
    "tinyint": (pg.INT2, Storage.INT8),
    "smallint": (pg.INT2, Storage.INT16),
    "integer": (pg.INT4, Storage.INT32),
    "bigint": (pg.INT8, Storage.INT64),
    "real": (pg.FLOAT4, Storage.FLOAT),
    "double precision": (pg.FLOAT8, Storage.DOUBLE),
    "text": (pg.TEXT, Storage.VARCHAR),
    "varchar": (pg.VARCHAR, Storage.VARCHAR),
    "uuid": (pg.UUID, Storage.VARCHAR),
    "jsonb": (pg.JSONB, Storage.JSON),
    "timestamptz": (pg.TIMESTAMPTZ, Storage.TIMESTAMPTZ),
    "vector": (pg.VECTOR, Storage.FLOAT_VECTOR),
    "halfvec": (pg.HALFVEC, Storage.FLOAT16_VECTOR),
    "bfloat16_vector": (pg.VECTOR, Storage.BFLOAT16_VECTOR),
    "int8_vector": (pg.VECTOR, Storage.INT8_VECTOR),
    "bit": (pg.BIT, Storage.BINARY_VECTOR),
    "sparsevec": (pg.SPARSEVEC, Storage.SPARSE_FLOAT_VECTOR),
}
_SERIALS = {
    **dict.fromkeys(("smallserial", "serial2"), "smallint"),
    **dict.fromkeys(("serial", "serial4"), "integer"),
    **dict.fromkeys(("bigserial", "serial8"), "bigint"),
}
_SYNONYMS = {
    **_SERIALS,
    "bool": "boolean",
    **dict.fromkeys(("int2", "int16"), "smallint"),
    **dict.fromkeys(("int4", "int32"), "integer"),
    **dict.fromkeys(("int8", "int64"), "bigint"),
    "float4": "real",
    **dict.fromkeys(("float8", "double"), "double precision"),
    "float_vector": "vector",
    "float16_vector": "halfvec",
    "binary_vector": "bit",
    "sparse_float_vector": "sparsevec",
}
_INSTEAD = {
    "numeric": "Use double precision, or bigint for exact amounts in their smallest unit.",
    "money": "Use bigint, for amounts in their smallest unit.",
    **dict.fromkeys(("timestamp", "date"), "Use timestamptz."),
    **dict.fromkeys(("time", "timetz", "interval"), "Use bigint or double precision, for seconds."),
    "json": "Use jsonb.",
    "bpchar": "Use varchar or text.",
    "bytea": "Use text, with the bytes in base64.",
    "varbit": "Use bit(n).",
    "tsvector": "Use sparsevec GENERATED ALWAYS AS (bm25(column)) STORED.",
}
_NOT_IN_ARRAYS = (pg.JSONB, pg.TIMESTAMPTZ, pg.UUID)


def typed_field(name: str, written: TypeName, can: Capabilities) -> Field:
    """A nullable field of the type, without its place in a table."""
    label = _SYNONYMS.get(written.name, written.name)
    if label not in TYPES:
        raise _unknown(written)
    pg_type, storage = TYPES[label]
    try:
        modifier = pg.type_modifier(pg_type, written.modifiers)
    except SqlError as error:
        raise error.at(written.position) from None
    field = Field(name, 0, pg_type, storage, modifier, nullable=True)
    if written.name in _SERIALS:
        field = replace(field, sequence="serial", nullable=False)
    if storage.is_vector:
        field = _vector(field, written, can)
    elif storage is Storage.VARCHAR:
        field = replace(field, max_length=_max_length(field, written))
    elif storage is Storage.TIMESTAMPTZ and modifier not in (-1, 6):
        message = "Milvus keeps timestamps to the microsecond"
        raise cannot_keep(message, written.position, "Leave the precision out.")
    return _array(field, written) if written.is_array else field


def _unknown(written: TypeName) -> SqlError:
    name = written.name
    if name in _INSTEAD or pg.by_name(name):
        shown = "character" if name == "bpchar" else name
        return cannot_keep(f"Milvus has no type like {shown}", written.position, _INSTEAD.get(name))
    hint = suggest(name, [*TYPES, *_SYNONYMS])
    message = f'type "{name}" does not exist'
    return SqlError(State.UNDEFINED_OBJECT, message, position=written.position, hint=hint)


def _vector(field: Field, written: TypeName, can: Capabilities) -> Field:
    name, position = written.name, written.position
    field = replace(field, nullable=can.null_vectors)
    if not written.modifiers:
        if field.storage is Storage.SPARSE_FLOAT_VECTOR:
            return replace(field, type=pg.JSONB)
        hint = f"Write it after the type, as in {name}(384)."
        raise cannot_keep("Milvus needs the dimension of a vector column", position, hint)
    if field.type is pg.BIT and field.modifier % 8:
        hint = "Give a length that is a multiple of 8. For one bit, use boolean."
        raise cannot_keep("Milvus stores bits in whole bytes", position, hint)
    return replace(field, dimension=field.modifier)


def _max_length(field: Field, written: TypeName) -> int:
    if not written.modifiers:
        return _UUID_LENGTH if field.type is pg.UUID else MAX_STRING_BYTES
    (characters,) = written.modifiers
    if characters > MAX_STRING_BYTES:
        message = f"Milvus keeps strings of at most {MAX_STRING_BYTES} bytes"
        raise cannot_keep(message, written.position, "Use text.")
    return min(characters * _BYTES_PER_CHARACTER, MAX_STRING_BYTES)


def _array(item: Field, written: TypeName) -> Field:
    if item.storage.is_vector or item.type in _NOT_IN_ARRAYS or item.sequence:
        hint = "Arrays hold booleans, numbers or strings. Use jsonb for anything else."
        raise cannot_keep(f"Milvus has no arrays of {written.name}", written.position, hint)
    return replace(
        item,
        type=pg.array_of(item.type),
        storage=Storage.ARRAY,
        element=item.storage,
        max_capacity=MAX_ARRAY_ITEMS,
    )
