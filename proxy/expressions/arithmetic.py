"""PostgreSQL's arithmetic on numbers."""

import math
import operator
from collections.abc import Callable
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, ROUND_HALF_UP, Context, Decimal
from typing import Any

from proxy import pgtypes as pg
from proxy.errors import SqlError, State
from proxy.expressions.coercion import FLOATS, INTEGERS
from proxy.pgtypes import PgType, Style
from proxy.pgtypes.integers import fit_integer

_EXACT = Context(MAX_PREC, ROUND_HALF_UP, MIN_EMIN, MAX_EMAX, traps=[])
_MAX_WHOLE_DIGITS = 131_072
_MAX_SCALE = 16_383
_MAX_QUOTIENT_SCALE = 1000
_QUOTIENT_DIGITS = 16


def number_operator(name: str, of: PgType) -> Callable[[Any, Any], Any] | None:
    """`name` on two numbers of one type, if there is such an operator."""
    table = _INTEGER if of in INTEGERS else _FLOAT if of in FLOATS else _NUMERIC
    if (function := table.get(name)) is None:
        return None

    def apply(left: Any, right: Any) -> Any:
        if name in ("/", "%") and right == 0 and left == left:
            raise SqlError(State.DIVISION_BY_ZERO, "division by zero")
        result = function(left, right)
        if of in FLOATS:
            return _checked_float(result, of, name, left, right)
        return fit_integer(result, of) if of in INTEGERS else _checked_numeric(result)

    return apply


def negate(value: Any, of: PgType) -> Any:
    if of in INTEGERS:
        return fit_integer(-value, of)
    return _EXACT.minus(value) if of is pg.NUMERIC else -value


def _checked_float(result: float, of: PgType, name: str, left: float, right: float) -> Any:
    if math.isfinite(left) and math.isfinite(right):
        vanished = result == 0 and name in ("*", "/") and left != 0 and right != 0
        if vanished or math.isinf(result):
            problem = "underflow" if vanished else "overflow"
            raise SqlError(State.NUMERIC_VALUE_OUT_OF_RANGE, f"value out of range: {problem}")
    return result if of is pg.FLOAT8 else pg.cast(result, pg.FLOAT8, of, Style())


def _checked_numeric(value: Decimal) -> Decimal:
    if not value.is_finite():
        return value
    if value.adjusted() >= _MAX_WHOLE_DIGITS:
        raise SqlError(State.NUMERIC_VALUE_OUT_OF_RANGE, "value overflows numeric format")
    return _EXACT.plus(_rounded(value, min(_scale(value), _MAX_SCALE)))


def _divide_integers(left: int, right: int) -> int:
    quotient = abs(left) // abs(right)
    return quotient if (left < 0) == (right < 0) else -quotient


def _divide_numerics(left: Decimal, right: Decimal) -> Decimal:
    """The quotient, at the scale that PostgreSQL picks from its base-10000 digits."""
    if not (left.is_finite() and right.is_finite()):
        return (
            Decimal(0) if left.is_finite() and right.is_infinite() else _EXACT.divide(left, right)
        )
    (left_weight, left_digit), (right_weight, right_digit) = _leading(left), _leading(right)
    weight = left_weight - right_weight - (left_digit <= right_digit)
    scale = max(_QUOTIENT_DIGITS - 4 * weight, _scale(left), _scale(right))
    scale = min(scale, _MAX_QUOTIENT_SCALE)
    one_digit_more = _EXACT.divide_int(_EXACT.scaleb(left, scale + 1), right)
    return _rounded(_EXACT.scaleb(one_digit_more, -scale - 1), scale)


def _leading(value: Decimal) -> tuple[int, int]:
    weight = value.adjusted() // 4 if value else 0
    return weight, abs(int(_EXACT.scaleb(value, -4 * weight)))


def _scale(value: Decimal) -> int:
    return max(0, -int(value.as_tuple().exponent))


def _rounded(value: Decimal, scale: int) -> Decimal:
    return _EXACT.quantize(value, Decimal((0, (1,), -scale)))


_Operators = dict[str, Callable[[Any, Any], Any]]
_RING: _Operators = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_INTEGER: _Operators = _RING | {
    "/": _divide_integers,
    "%": lambda left, right: left - right * _divide_integers(left, right),
}
_FLOAT: _Operators = _RING | {"/": lambda left, right: left / right if right else math.nan}
_NUMERIC: _Operators = {
    "+": _EXACT.add,
    "-": _EXACT.subtract,
    "*": _EXACT.multiply,
    "/": _divide_numerics,
    "%": _EXACT.remainder,
}
