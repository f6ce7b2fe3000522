"""PostgreSQL's types: OIDs, text and binary codecs, casts, and DataRows."""

from proxy.pgtypes.arrays import array_of
from proxy.pgtypes.base import Bits, Interval, PgType, Sparse, Style
from proxy.pgtypes.casts import can_cast, cast, type_modifier
from proxy.pgtypes.datetimes import DATE, INTERVAL, TIMESTAMP, TIMESTAMPTZ, parse_timezone
from proxy.pgtypes.numbers import BOOL, FLOAT4, FLOAT8, INT2, INT4, INT8, NUMERIC, OID
from proxy.pgtypes.rows import DataRows, decode, encode_rows, has_nul
from proxy.pgtypes.strings import (
    BPCHAR,
    BYTEA,
    JSON,
    JSONB,
    NAME,
    NUL_SHOWN,
    TEXT,
    UNKNOWN,
    UUID,
    VARCHAR,
    Texts,
    jsonb_text,
    stored_jsonb,
)
from proxy.pgtypes.vectors import BIT, HALFVEC, SPARSEVEC, VARBIT, VECTOR

_ELEMENTS = (
    *(BOOL, INT2, INT4, INT8, OID, FLOAT4, FLOAT8, NUMERIC),
    *(TEXT, VARCHAR, BPCHAR, NAME, UUID, BYTEA, JSON, JSONB),
    *(DATE, TIMESTAMP, TIMESTAMPTZ, INTERVAL),
    *(VECTOR, HALFVEC, SPARSEVEC, BIT, VARBIT),
)
TYPES = (UNKNOWN, *_ELEMENTS, *map(array_of, _ELEMENTS))
by_oid = {each.oid: each for each in TYPES}.get
by_name = {each.name: each for each in TYPES}.get
