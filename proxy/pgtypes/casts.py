"""PostgreSQL's and pgvector's explicit casts."""

import math
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from proxy.errors import SqlError, State
from proxy.pgtypes.base import Bits, PgType, Sparse, Style, out_of_range
from proxy.pgtypes.bits import BIT, VARBIT, bits_to_int, int_to_bits
from proxy.pgtypes.datetimes import DATE, MOMENTS, TIMESTAMPTZ
from proxy.pgtypes.floats import FLOAT4, FLOAT8, SURE_DIGITS, to_single
from proxy.pgtypes.integers import BOOL, INT2, INT4, INT8, OID, fit_integer
from proxy.pgtypes.jsons import JSON, JSONB, load_json
from proxy.pgtypes.modifiers import apply_modifier
from proxy.pgtypes.numeric import NUMERIC, round_numeric
from proxy.pgtypes.registry import array_of
from proxy.pgtypes.sparse import SPARSEVEC, make_sparse
from proxy.pgtypes.strings import BPCHAR, NAME, STRINGS, TEXT, VARCHAR
from proxy.pgtypes.timezones import from_local, in_zone
from proxy.pgtypes.vectors import (
    HALFVEC,
    VECTOR,
    check_dimensions,
    check_no_nulls,
    pack_vector,
    vector_array,
)

Converter = Callable[[Any, PgType, PgType, Style], Any]  # value, source, target, style


def can_cast(source: PgType, target: PgType) -> bool:
    if source.element and target.element:
        return can_cast(source.element, target.element)
    return _converter(source, target) is not None


def cast(value: Any, source: PgType, target: PgType, style: Style, modifier: int = -1) -> Any:
    """`value::target`, where `modifier` comes from type_modifier(). NULL stays NULL."""
    if source is target and modifier < 0:
        return value
    if not can_cast(source, target):
        raise SqlError(State.CANNOT_COERCE, f"cannot cast type {source.label} to {target.label}")
    if value is None:
        return None
    if source.element and target.element:
        return [cast(item, source.element, target.element, style, modifier) for item in value]
    if target is BIT and source in (INT4, INT8):  # the one cast that keeps the right-hand end
        return int_to_bits(value, max(modifier, 1))
    convert = _converter(source, target) or _keep
    value = convert(value, source, target, style)
    if target.element:
        return cast(value, target, target, style, modifier) if modifier >= 0 else value
    return apply_modifier(value, target, modifier)


def _converter(source: PgType, target: PgType) -> Converter | None:
    if source is target:
        return _keep
    through_text = _through_text if source in STRINGS or target in STRINGS else None
    return _CONVERTERS.get((source, target), through_text)


def _keep(value: Any, *_: object) -> Any:
    return value


def _through_text(value: Any, source: PgType, target: PgType, style: Style) -> Any:
    return target.input(value if source in STRINGS else source.output(value, style).decode(), style)


def _unpad(value: str, _: PgType, target: PgType, style: Style) -> Any:
    return target.input(value.rstrip(" "), style)


def _to_integer(value: float | Decimal, _: PgType, target: PgType, style: Style) -> int:
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise SqlError(State.FEATURE_NOT_SUPPORTED, f"cannot convert {value} to {target.label}")
        value = round_numeric(value, 0)
    if not math.isfinite(value):
        raise out_of_range(target.label)
    return fit_integer(round(value), target)


def _to_float(value: float | Decimal, source: PgType, target: PgType, style: Style) -> Any:
    if source not in (FLOAT4, FLOAT8):
        return target.input(str(value or 0), style)
    return to_single(float(value)) if target is FLOAT4 else value


def _to_numeric(value: float, source: PgType, *_: object) -> Decimal:
    return Decimal(f"{value:.{SURE_DIGITS[source.size]}g}" if source in (FLOAT4, FLOAT8) else value)


def _int8_to_oid(value: int, *_: object) -> int:
    if value < 0:
        raise out_of_range("oid")
    return fit_integer(value, OID)


def _bits_to_integer(bits: Bits, _: PgType, target: PgType, style: Style) -> Any:
    if bits.length > 8 * target.size:
        raise out_of_range(target.label)
    return target.receive(bits_to_int(bits).to_bytes(target.size))


def _from_jsonb(text: str, _: PgType, target: PgType, style: Style) -> Any:
    value = load_json(text)
    source = BOOL if target is BOOL else NUMERIC
    if not isinstance(value, bool if target is BOOL else Decimal):
        kinds = {str: "string", list: "array", dict: "object", bool: "boolean", Decimal: "numeric"}
        message = f"cannot cast jsonb {kinds.get(type(value), 'null')} to type {target.label}"
        raise SqlError(State.INVALID_PARAMETER_VALUE, message)
    return cast(value, source, target, style)


def _between_moments(value: Any, source: PgType, target: PgType, style: Style) -> date:
    local: datetime = datetime.combine(value, time()) if source is DATE else value
    if source is TIMESTAMPTZ:
        local = in_zone(value, style.timezone).replace(tzinfo=None, fold=0)
    if target is TIMESTAMPTZ:
        return from_local(local, style.timezone)
    return local.date() if target is DATE else local


def _between_vectors(value: Any, source: PgType, target: PgType, _: Style) -> Any:
    if source is SPARSEVEC:
        numbers = _spread(value, target)
    else:
        numbers = value if source.element else vector_array(value, source.name).tolist()
    if target.element:
        return numbers
    if target is not SPARSEVEC:
        return pack_vector(numbers, target.name)
    check_no_nulls(numbers)
    return make_sparse(((i, float(n)) for i, n in enumerate(numbers) if n), len(numbers))


def _spread(value: Sparse, target: PgType) -> list[float]:
    if value.dimension is None:
        raise SqlError(
            State.DATA_EXCEPTION, f"a sparsevec needs a dimension to become a {target.name}"
        )
    check_dimensions(value.dimension, target.name)
    entries = dict(zip(value.indices, value.values, strict=True))
    return [entries.get(index, 0.0) for index in range(value.dimension)]


_INTEGERS = (INT2, INT4, INT8)
_NUMBERS = (*_INTEGERS, FLOAT4, FLOAT8, NUMERIC)
_VECTORS = (VECTOR, HALFVEC, SPARSEVEC)
_RULES: list[tuple[tuple[PgType, ...], tuple[PgType, ...], Converter]] = [
    (_NUMBERS, _INTEGERS, _to_integer),
    (_NUMBERS, (FLOAT4, FLOAT8), _to_float),
    (_NUMBERS, (NUMERIC,), _to_numeric),
    ((INT2, INT4), (OID,), _to_integer),
    ((INT8,), (OID,), _int8_to_oid),
    ((OID,), (INT4,), lambda value, *_: INT4.receive(OID.send(value))),
    ((OID,), (INT8,), _keep),
    ((INT4,), (BOOL,), lambda value, *_: bool(value)),
    ((BOOL,), (INT4,), lambda value, *_: int(value)),
    ((BOOL,), (TEXT, VARCHAR, BPCHAR), lambda value, *_: "true" if value else "false"),
    ((BPCHAR,), (TEXT, VARCHAR, NAME), _unpad),
    ((INT4, INT8, VARBIT), (BIT,), _keep),
    ((BIT,), (VARBIT,), _keep),
    ((BIT,), (INT4, INT8), _bits_to_integer),
    ((JSON, JSONB), (JSON, JSONB), _through_text),
    ((JSONB,), (BOOL, *_NUMBERS), _from_jsonb),
    (MOMENTS, MOMENTS, _between_moments),
    ((*_VECTORS, *map(array_of, _NUMBERS)), _VECTORS, _between_vectors),
    ((VECTOR, HALFVEC), (array_of(FLOAT4),), _between_vectors),
]
_CONVERTERS = {
    (source, target): convert
    for sources, targets, convert in _RULES
    for source in sources
    for target in targets
}
