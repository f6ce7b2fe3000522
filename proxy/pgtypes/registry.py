"""Every type, by OID and by name."""

from proxy.errors import SqlError, State
from proxy.pgtypes.arrays import array_type
from proxy.pgtypes.base import PgType
from proxy.pgtypes.datetimes import DATE, INTERVAL, TIMESTAMP, TIMESTAMPTZ
from proxy.pgtypes.jsons import JSON, JSONB
from proxy.pgtypes.numbers import BOOL, FLOAT4, FLOAT8, INT2, INT4, INT8, NUMERIC, OID
from proxy.pgtypes.strings import BPCHAR, BYTEA, NAME, TEXT, UNKNOWN, UUID, VARCHAR
from proxy.pgtypes.vectors import BIT, HALFVEC, SPARSEVEC, VARBIT, VECTOR

_ARRAY_OIDS = {
    BOOL: 1000,
    BYTEA: 1001,
    NAME: 1003,
    INT2: 1005,
    INT4: 1007,
    TEXT: 1009,
    BPCHAR: 1014,
    VARCHAR: 1015,
    INT8: 1016,
    FLOAT4: 1021,
    FLOAT8: 1022,
    OID: 1028,
    TIMESTAMP: 1115,
    DATE: 1182,
    TIMESTAMPTZ: 1185,
    INTERVAL: 1187,
    NUMERIC: 1231,
    BIT: 1561,
    VARBIT: 1563,
    UUID: 2951,
    JSON: 199,
    JSONB: 3807,
    VECTOR: 16387,
    HALFVEC: 16388,
    SPARSEVEC: 16389,
}
_ARRAYS = {element: array_type(oid, element) for element, oid in _ARRAY_OIDS.items()}
TYPES = (UNKNOWN, *_ARRAYS, *_ARRAYS.values())
_BY_OID = {pg_type.oid: pg_type for pg_type in TYPES}
_BY_NAME = {pg_type.name: pg_type for pg_type in TYPES}


def array_of(element: PgType) -> PgType:
    """The array type of `element`. Unknown items are text, as in ARRAY['a']."""
    if element.element:
        raise SqlError(State.FEATURE_NOT_SUPPORTED, "nested arrays are not supported")
    return _ARRAYS[TEXT if element is UNKNOWN else element]


def by_oid(oid: int) -> PgType | None:
    return _BY_OID.get(oid)


def by_name(name: str) -> PgType | None:
    return _BY_NAME.get(name)
