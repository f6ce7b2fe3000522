"""numeric. In binary it is a header and digits of base 10,000."""

import re
import struct
from decimal import MAX_PREC, ROUND_DOWN, ROUND_HALF_UP, Context, Decimal

from proxy.errors import SqlError, State
from proxy.pgtypes.base import SPACE, PgType, Style, invalid_binary, invalid_text, unpack
from proxy.pgtypes.floats import DECIMAL

_NUMERIC = re.compile(rf"{DECIMAL}|[+-]?(?:inf|infinity)|nan", re.IGNORECASE | re.ASCII)
_MAX_WHOLE_DIGITS = 131_072
_MAX_SCALE = 16_383
_MAX_IMPLIED_ZEROS = 400  # past float8's range; all are printed, so short input could grow vast
_NEGATIVE = 0x4000
_SPECIAL_SIGNS = {"NaN": 0xC000, "Infinity": 0xD000, "-Infinity": 0xF000}
_SPECIAL_VALUES = {sign: Decimal(name) for name, sign in _SPECIAL_SIGNS.items()}
_EXACT = Context(prec=MAX_PREC)


def round_numeric(value: Decimal, scale: int, rounding: str = ROUND_HALF_UP) -> Decimal:
    return value.quantize(Decimal((0, (1,), -scale)), rounding, _EXACT)


def _scale(value: Decimal) -> int:
    return max(0, -int(value.as_tuple().exponent))


def read_numeric(text: str, _: Style | None = None) -> Decimal:
    match = _NUMERIC.fullmatch(text.strip(SPACE))
    if not match:
        raise invalid_text("numeric", text)
    if len((match["exponent"] or "").lstrip("+-0")) > 9:
        raise _numeric_overflow()
    value = Decimal(match[0])
    if value.is_finite():
        _check_numeric_size(value.adjusted(), _scale(value), len(text))
    return value


def _check_numeric_size(exponent: int, scale: int, digits_given: int) -> None:
    implied_zeros = max(exponent, scale) - digits_given
    if exponent >= _MAX_WHOLE_DIGITS or scale > _MAX_SCALE or implied_zeros > _MAX_IMPLIED_ZEROS:
        raise _numeric_overflow()


def _numeric_overflow() -> SqlError:
    return SqlError(State.NUMERIC_VALUE_OUT_OF_RANGE, "value overflows numeric format")


def numeric_text(value: Decimal) -> str:
    return format(value if value else value.copy_abs(), "f")


def _write_numeric(value: Decimal, _: Style) -> bytes:
    return numeric_text(value).encode()


def _receive_numeric(data: bytes) -> Decimal:
    count, weight, sign, scale = unpack(">HhHH", data[:8], "numeric")
    groups = unpack(f">{count}H", data[8:], "numeric")
    if sign in _SPECIAL_VALUES:
        return _SPECIAL_VALUES[sign]
    if sign not in (0, _NEGATIVE) or scale > _MAX_SCALE or max(groups, default=0) > 9999:
        raise invalid_binary("numeric")
    _check_numeric_size(4 * weight, scale, 4 * count)
    digits = "".join(f"{group:04}" for group in groups)
    value = Decimal(f"{'-' if sign else ''}0{digits}e{4 * (weight + 1 - count)}")
    return round_numeric(value, scale, ROUND_DOWN)


def _send_numeric(value: Decimal) -> bytes:
    if not value.is_finite():
        scale = 0 if value.is_nan() else 32  # meaningless, but what PostgreSQL sends
        return struct.pack(">HhHH", 0, 0, _SPECIAL_SIGNS[str(value)], scale)
    if not value:
        return struct.pack(">HhHH", 0, 0, 0, _scale(value))
    weight, place = divmod(value.adjusted(), 4)
    digits = "0" * (3 - place) + "".join(map(str, value.as_tuple().digits)).rstrip("0")
    groups = [int(digits[at : at + 4].ljust(4, "0")) for at in range(0, len(digits), 4)]
    sign = _NEGATIVE if value < 0 else 0
    return struct.pack(f">HhHH{len(groups)}H", len(groups), weight, sign, _scale(value), *groups)


NUMERIC = PgType(
    1700, "numeric", "numeric", -1, read_numeric, _write_numeric, _receive_numeric, _send_numeric
)
