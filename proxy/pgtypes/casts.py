"""PostgreSQL's and pgvector's explicit casts, and the type modifiers that they apply.

A modifier is the numbers in varchar(20) or numeric(10, 2), packed as in pg_attribute.
"""

import math
from collections.abc import Callable
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from proxy.errors import SqlError, State, not_supported
from proxy.pgtypes import datetimes, numbers, vectors
from proxy.pgtypes.arrays import array_of
from proxy.pgtypes.base import Bits, PgType, Sparse, Style, out_of_range
from proxy.pgtypes.datetimes import DATE, INTERVAL, MOMENTS, TIMESTAMP, TIMESTAMPTZ
from proxy.pgtypes.numbers import BOOL, FLOAT4, FLOAT8, INT2, INT4, INT8, NUMERIC, OID
from proxy.pgtypes.strings import BPCHAR, JSON, JSONB, NAME, STRINGS, TEXT, VARCHAR, load_json
from proxy.pgtypes.vectors import BIT, HALFVEC, SPARSEVEC, VARBIT, VECTOR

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
        return vectors.int_to_bits(value, max(modifier, 1))
    convert = _converter(source, target) or _keep
    value = convert(value, source, target, style)
    if target.element:
        return cast(value, target, target, style, modifier)
    fit = _FITTERS.get(target)
    return fit(value, modifier) if fit and modifier >= 0 else value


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
            raise not_supported(f"cannot convert {value} to {target.label}")
        value = numbers.round_numeric(value, 0)
    if not math.isfinite(value):
        raise out_of_range(target.label)
    return numbers.fit_integer(round(value), target)


def _to_float(value: float | Decimal, source: PgType, target: PgType, style: Style) -> Any:
    if source not in (FLOAT4, FLOAT8):
        return target.input(str(value or 0), style)
    return numbers.to_single(float(value)) if target is FLOAT4 else value


def _to_numeric(value: float, source: PgType, *_: object) -> Decimal:
    is_float = source in (FLOAT4, FLOAT8)
    return Decimal(f"{value:.{numbers.SURE_DIGITS[source.size]}g}" if is_float else value)


def _int8_to_oid(value: int, *_: object) -> int:
    if value < 0:
        raise out_of_range("oid")
    return numbers.fit_integer(value, OID)


def _bits_to_integer(bits: Bits, _: PgType, target: PgType, style: Style) -> Any:
    if bits.length > 8 * target.size:
        raise out_of_range(target.label)
    return target.receive(vectors.bits_to_int(bits).to_bytes(target.size))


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
        local = datetimes.in_zone(value, style.timezone).replace(tzinfo=None, fold=0)
    if target is TIMESTAMPTZ:
        return datetimes.from_local(local, style.timezone)
    return local.date() if target is DATE else local


def _between_vectors(value: Any, source: PgType, target: PgType, _: Style) -> Any:
    if source is SPARSEVEC:
        items = _spread(value, target)
    else:
        items = value if source.element else vectors.vector_array(value, source.name).tolist()
    if target.element:
        return items
    if target is not SPARSEVEC:
        return vectors.pack_vector(items, target.name)
    vectors.check_no_nulls(items)
    return vectors.make_sparse(((i, float(n)) for i, n in enumerate(items) if n), len(items))


def _spread(value: Sparse, target: PgType) -> list[float]:
    if value.dimension is None:
        raise SqlError(
            State.DATA_EXCEPTION, f"a sparsevec needs a dimension to become a {target.name}"
        )
    vectors.check_dimensions(value.dimension, target.name)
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


_HEADER = 4  # PostgreSQL counts its length word in some modifiers
_MAX_CHARACTERS = 10_485_760
_MAX_PRECISION = 1000
_MAX_LENGTHS = {
    VARCHAR: _MAX_CHARACTERS,
    BPCHAR: _MAX_CHARACTERS,
    BIT: 8 * _MAX_CHARACTERS,
    VARBIT: 8 * _MAX_CHARACTERS,
    VECTOR: vectors.MAX_DIMENSIONS,
    HALFVEC: vectors.MAX_DIMENSIONS,
    SPARSEVEC: vectors.MAX_SPARSE_DIMENSION,
}


def type_modifier(pg_type: PgType, modifiers: tuple[int, ...]) -> int:
    """The packed form of a type's modifiers; -1 for none."""
    if not modifiers:
        return -1
    base = pg_type.element or pg_type
    if base is INTERVAL:
        raise not_supported(
            "interval fields and precision are not supported",
            hint="Put the unit inside the quotes: interval '7 days'.",
        )
    if base not in _FITTERS:
        raise SqlError(State.SYNTAX_ERROR, f'type modifier is not allowed for type "{base.name}"')
    first, *rest = modifiers
    if base is NUMERIC:
        scale = rest[0] if rest else 0
        if len(rest) <= 1 and 1 <= first <= _MAX_PRECISION and abs(scale) <= _MAX_PRECISION:
            return (first << 16 | scale & 0x7FF) + _HEADER
    elif base in (TIMESTAMP, TIMESTAMPTZ):
        if not rest and first >= 0:
            return min(first, 6)
    elif not rest and 1 <= first <= _MAX_LENGTHS[base]:
        return first + _HEADER if base in (VARCHAR, BPCHAR) else first
    message = f"invalid type modifier for type {base.label}: ({', '.join(map(str, modifiers))})"
    raise SqlError(State.INVALID_PARAMETER_VALUE, message)


def _fit_numeric(value: Decimal, modifier: int) -> Decimal:
    if value.is_nan():
        return value
    precision, packed_scale = divmod(modifier - _HEADER, 1 << 16)
    scale = (packed_scale ^ 0x400) - 0x400
    if value.is_finite():
        rounded = numbers.round_numeric(value, scale)
        if not rounded or rounded.adjusted() < precision - scale:
            return rounded
    raise SqlError(
        State.NUMERIC_VALUE_OUT_OF_RANGE,
        "numeric field overflow",
        detail=f"A field with precision {precision}, scale {scale} must round to an absolute "
        f"value less than 10^{precision - scale}.",
    )


def _fit_bits(bits: Bits, length: int) -> Bits:
    return vectors.int_to_bits(vectors.bits_to_int(bits) << length >> bits.length, length)


def _timestamp_fitter(pg_type: PgType) -> Callable[[datetime, int], Any]:
    def fit(value: datetime, precision: int) -> Any:
        count, unit = int.from_bytes(pg_type.send(value), signed=True), 10 ** (6 - precision)
        rounded = (abs(count) + unit // 2) // unit * unit * (-1 if count < 0 else 1)
        return pg_type.receive(rounded.to_bytes(8, signed=True))

    return fit


def _expect_dimensions(value: object, actual: int, expected: int) -> object:
    if actual != expected:
        raise SqlError(State.DATA_EXCEPTION, f"expected {expected} dimensions, not {actual}")
    return value


def _fit_sparse(value: Sparse, dimension: int) -> Any:
    _expect_dimensions(value, value.dimension or dimension, dimension)
    return vectors.make_sparse(zip(value.indices, value.values, strict=True), dimension)


# Each fits a value to a modifier as an explicit cast does: it cuts, pads, rounds or refuses.
_FITTERS: dict[PgType, Callable[[Any, int], Any]] = {
    VARCHAR: lambda text, n: text[: n - _HEADER],
    BPCHAR: lambda text, n: text[: n - _HEADER].ljust(n - _HEADER),
    NUMERIC: _fit_numeric,
    BIT: _fit_bits,
    VARBIT: lambda bits, n: _fit_bits(bits, min(n, bits.length)),
    TIMESTAMP: _timestamp_fitter(TIMESTAMP),
    TIMESTAMPTZ: _timestamp_fitter(TIMESTAMPTZ),
    VECTOR: lambda value, n: _expect_dimensions(value, len(value) // 4, n),
    HALFVEC: lambda value, n: _expect_dimensions(value, len(value) // 2, n),
    SPARSEVEC: _fit_sparse,
}
