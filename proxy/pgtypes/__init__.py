"""PostgreSQL's types: OIDs, text and binary codecs, casts, and DataRows."""

from proxy.pgtypes.base import Bits, Interval, PgType, Sparse, Style
from proxy.pgtypes.casts import can_cast, cast, type_modifier
from proxy.pgtypes.datetimes import DATE, INTERVAL, TIMESTAMP, TIMESTAMPTZ, parse_timezone
from proxy.pgtypes.jsons import JSON, JSONB, jsonb_text, stored_jsonb
from proxy.pgtypes.numbers import BOOL, FLOAT4, FLOAT8, INT2, INT4, INT8, NUMERIC, OID
from proxy.pgtypes.registry import array_of, by_name, by_oid
from proxy.pgtypes.rows import DataRows, decode, decode_rows, encode_rows, has_nul
from proxy.pgtypes.strings import (
    BPCHAR,
    BYTEA,
    NAME,
    NUL_SHOWN,
    TEXT,
    UNKNOWN,
    UUID,
    VARCHAR,
    Texts,
)
from proxy.pgtypes.vectors import BIT, HALFVEC, SPARSEVEC, VARBIT, VECTOR
