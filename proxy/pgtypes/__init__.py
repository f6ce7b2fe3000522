"""PostgreSQL's types: OIDs, text and binary codecs, casts, and DataRows."""

from proxy.pgtypes.base import Bits, Interval, PgType, Sparse, Style
from proxy.pgtypes.bits import BIT, VARBIT
from proxy.pgtypes.casts import can_cast, cast
from proxy.pgtypes.datetimes import DATE, TIMESTAMP, TIMESTAMPTZ
from proxy.pgtypes.floats import FLOAT4, FLOAT8
from proxy.pgtypes.integers import BOOL, INT2, INT4, INT8, OID
from proxy.pgtypes.intervals import INTERVAL
from proxy.pgtypes.jsons import JSON, JSONB, jsonb_text, stored_jsonb
from proxy.pgtypes.modifiers import type_modifier
from proxy.pgtypes.numeric import NUMERIC
from proxy.pgtypes.registry import array_of, by_name, by_oid
from proxy.pgtypes.rows import DataRows, decode, decode_rows, encode_rows, has_nul
from proxy.pgtypes.sparse import SPARSEVEC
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
from proxy.pgtypes.timezones import parse_timezone
from proxy.pgtypes.vectors import HALFVEC, VECTOR
