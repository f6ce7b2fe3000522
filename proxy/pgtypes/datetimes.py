"""Time zones, dates, timestamps and intervals.

Dates are written as ISO, and read in the order of DateStyle too. Intervals are written in
IntervalStyle postgres.
"""

import re
import struct
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from fractions import Fraction
from importlib.resources import files
from zoneinfo import ZoneInfo

from proxy.errors import SqlError, State
from proxy.pgtypes.base import SPACE, Interval, PgType, Style, quoted, unpack

# Time zones

_NAMES = {name.lower(): name for name in files("tzdata").joinpath("zones").read_text().split()}
_HOURS = re.compile(r"[+-]?[0-9]{1,2}(?:\.[0-9]{1,9})?")
_POSIX = re.compile(
    r"(?:[A-Za-z]*|<[^<>]*>)([+-]?)([0-9]{1,2})(?::([0-5]?[0-9])(?::([0-5]?[0-9]))?)?"
)


def _offset_of(sign: str, hours: str, minutes: str | None, seconds: str | None) -> timedelta:
    offset = timedelta(hours=int(hours), minutes=int(minutes or 0), seconds=int(seconds or 0))
    return -offset if sign == "-" else offset


def iana_name(name: str) -> str | None:
    """A zone's name as IANA spells it, or None for a fixed offset."""
    return _NAMES.get(name.lower())


def parse_timezone(name: str) -> tzinfo:
    """A value of TimeZone. Bare hours count east of Greenwich; POSIX forms (GMT-02:00) west."""
    if known := iana_name(name):
        return UTC if known == "UTC" else ZoneInfo(known)
    offset = None
    if _HOURS.fullmatch(name):
        offset = timedelta(seconds=int(float(name) * 3600))
    elif match := _POSIX.fullmatch(name):
        offset = -_offset_of(*match.groups())
    if offset is None or abs(offset) >= timedelta(days=1):
        raise SqlError(
            State.INVALID_PARAMETER_VALUE,
            f"time zone {quoted(name)} not recognized",
            hint="Use an IANA name such as Europe/Paris, or a fixed offset.",
        )
    return timezone(offset)


def _out_of_years() -> SqlError:
    return SqlError(
        State.DATETIME_FIELD_OVERFLOW,
        "date/time value out of range",
        hint="Years from 1 to 9999 AD are supported; infinity is not.",
    )


def in_zone(moment: datetime, zone: tzinfo) -> datetime:
    try:
        return moment.astimezone(zone)
    except OverflowError:
        raise _out_of_years() from None


def from_local(local: datetime, zone: tzinfo) -> datetime:
    """The instant of a wall-clock time. Around a change of clocks PostgreSQL takes the later."""
    return max(in_zone(local.replace(tzinfo=zone, fold=fold), UTC) for fold in (0, 1))


# Dates and timestamps

EPOCH = datetime(2000, 1, 1)
MICROSECOND = timedelta(microseconds=1)
_DAY = timedelta(days=1)
_TIMESTAMP = re.compile(
    r"""(?: (\d{4}) [-/] (\d\d?) [-/] (\d\d?) | (\d{4}) (\d\d) (\d\d) )
        (?: (?:\s++|T) (?: (\d\d?) : (\d\d?) (?: : (\d\d?) (\.\d++)? )?
                         | (\d\d) (\d\d) (\d\d) (\.\d++)? ) \s*+ (?P<half>[AP]M(?!\S))? )?
        \s*+ (?P<zone> (?<![-/]\d\d(?=-)) (?<![-/]\d(?=-)) [-+][\d:]++ | [A-Z][\w/+:-]*+ )?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_LOCAL_DATE = re.compile(
    r"(\d\d?|[a-z]{3,9}) ([-/.]|\ ) (\d\d?|[a-z]{3,9}) (?:\2|,\ ) (\d{4}|\d\d?) (?!\S)",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {"sept": 9} | {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3])
}
_OFFSET = re.compile(r"([+-])(\d\d?)(?:(?::|(?=\d\d$))(\d\d)(?::(\d\d))?)?")
_UNSUPPORTED = re.compile(r"[+-]?infinity|\d{4}-.* bc|\d{5,}-\d\d-\d\d.*", re.IGNORECASE)
# In a timestamp these are fixed offsets, even those that also name a zone with summer time.
_ABBREVIATIONS = {
    name: timezone(timedelta(hours=hours))
    for hours, names in {
        -8: "PST", -7: "PDT MST", -6: "MDT CST", -5: "CDT EST", -4: "EDT", 0: "Z ZULU UT WET",
        1: "BST CET MET", 2: "CEST EET", 3: "EEST MSK", 9: "JST KST", 10: "AEST", 11: "AEDT",
    }.items()
    for name in names.split()
}  # fmt: skip

CLOCK_WORD = re.compile(r"(?<![a-z_/])(now|today|tomorrow|yesterday)(?![a-z_/])", re.I | re.ASCII)
_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}


def pin_clock(text: str, now: datetime, style: Style) -> str:
    """The text of a time, or of an array or range of times, with 'now' and 'today' written out."""

    def written_out(word: re.Match[str]) -> str:
        local = in_zone(now, style.timezone)
        days = _DAYS_AHEAD.get(word[0].lower())
        return local.isoformat(" ") if days is None else f"{local.date() + timedelta(days)} "

    return CLOCK_WORD.sub(written_out, text)


def _bad_format(text: str, label: str) -> SqlError:
    return SqlError(
        State.INVALID_DATETIME_FORMAT,
        f"invalid input syntax for type {label}: {quoted(text)}",
        hint="Write it in ISO form, such as 2025-01-31 14:30:00+01.",
    )


def _read_zone(name: str, text: str, label: str) -> tzinfo:
    if name[0] in "+-":
        match = _OFFSET.fullmatch(name)
        if not match or int(match[2]) > 15 or max(match[3] or "", match[4] or "") > "59":
            raise SqlError(
                State.INVALID_TIME_ZONE_DISPLACEMENT_VALUE,
                f"time zone displacement out of range: {quoted(text)}",
            )
        return timezone(_offset_of(*match.groups()))
    try:
        return _ABBREVIATIONS.get(name.upper()) or parse_timezone(name)
    except SqlError:
        if name.isalpha():
            raise _bad_format(text, label) from None
        raise


def _read_fields(match: re.Match[str]) -> tuple[datetime, timedelta]:
    fields = [field for field in match.groups()[:14] if field]
    fraction = float(fields.pop()) if fields[-1].startswith(".") else 0
    year, month, day, hour, minute, second = [*map(int, fields), 0, 0, 0][:6]
    if match["half"]:
        if hour > 12:
            raise ValueError
        hour = hour % 12 + (12 if match["half"].upper() == "PM" else 0)
    time = timedelta(0, hour * 3600 + minute * 60 + second, round(fraction * 1e6))
    if minute > 59 or second > 60 or time > _DAY:
        raise ValueError
    return datetime(year, month, day), time


def _with_iso_date(text: str, order: str) -> str:
    """1/15/2024, 15.01.24, Jan 15, 2024 and 15-Jan-24 become 2024-1-15."""
    if not (match := _LOCAL_DATE.match(text)):
        return text
    first, second, third = parts = [match[group].lower() for group in (1, 3, 4)]
    if first in _MONTHS or second in _MONTHS:
        has_year_first = order == "YMD" and len(third) <= 2
        day_first, year_first = ("MDY", "MYD") if first in _MONTHS else ("DMY", "YMD")
        order = year_first if has_year_first else day_first
    year, month, day = (parts[order.index(each)] for each in "YMD")
    if not (year + day).isdecimal():
        return text
    full_year = int(year) if len(year) > 2 else (int(year) + 30) % 100 + 1970
    return f"{full_year:04}-{_MONTHS.get(month, month)}-{min(int(day), 99)}{text[match.end() :]}"


def _parse(text: str, label: str, style: Style) -> tuple[date, datetime, tzinfo | None]:
    """The day as written, the wall-clock time (24:00 is on the next day), and the zone if any."""
    bare = text.strip(SPACE)
    if _UNSUPPORTED.fullmatch(bare):
        raise _out_of_years()
    bare = "1970-01-01 Z" if bare.lower() == "epoch" else _with_iso_date(bare, style.date_order)
    match = _TIMESTAMP.fullmatch(bare)
    if not match:
        raise _bad_format(text, label)
    zone = _read_zone(match["zone"], text, label) if match["zone"] else None
    try:
        midnight, time = _read_fields(match)
        return midnight.date(), midnight + time, zone
    except (ValueError, OverflowError):
        message = f"date/time field value out of range: {quoted(text)}"
        raise SqlError(State.DATETIME_FIELD_OVERFLOW, message) from None


def _since_epoch(count: int, unit: timedelta) -> datetime:
    try:
        return EPOCH + count * unit
    except OverflowError:
        raise _out_of_years() from None


def _write_timestamp(value: datetime, _: Style) -> bytes:
    text = value.isoformat(" ")
    return (text.rstrip("0") if value.microsecond else text).encode()


def _receive_timestamp(data: bytes) -> datetime:
    return _since_epoch(unpack(">q", data, "timestamp")[0], MICROSECOND)


def _send_timestamp(value: datetime) -> bytes:
    return struct.pack(">q", (value - EPOCH) // MICROSECOND)


def _read_timestamptz(text: str, style: Style) -> datetime:
    _, local, zone = _parse(text, "timestamp with time zone", style)
    return from_local(local, zone or style.timezone)


def _write_timestamptz(value: datetime, style: Style) -> bytes:
    local = in_zone(value, style.timezone)
    offset = local.isoformat(timespec="seconds")[19:].removesuffix(":00")
    return _write_timestamp(local.replace(tzinfo=None), style) + offset.encode()


DATE = PgType(
    1082,
    "date",
    "date",
    4,
    input=lambda text, style: _parse(text, "date", style)[0],
    output=lambda day, _: day.isoformat().encode(),
    receive=lambda data: _since_epoch(unpack(">i", data, "date")[0], _DAY).date(),
    send=lambda day: struct.pack(">i", day.toordinal() - EPOCH.toordinal()),
)
TIMESTAMP = PgType(
    1114,
    "timestamp",
    "timestamp without time zone",
    8,
    input=lambda text, style: _parse(text, "timestamp", style)[1],
    output=_write_timestamp,
    receive=_receive_timestamp,
    send=_send_timestamp,
)
TIMESTAMPTZ = PgType(
    1184,
    "timestamptz",
    "timestamp with time zone",
    8,
    input=_read_timestamptz,
    output=_write_timestamptz,
    receive=lambda data: _receive_timestamp(data).replace(tzinfo=UTC),
    send=lambda moment: _send_timestamp(in_zone(moment, UTC).replace(tzinfo=None)),
)
MOMENTS = (DATE, TIMESTAMP, TIMESTAMPTZ)  # each converts implicitly to those after it


# Intervals

_UNIX_EPOCH = datetime.fromtimestamp(0, UTC)
_SECOND = 1_000_000
_MINUTE = 60 * _SECOND
_HOUR = 60 * _MINUTE
_DAY_LENGTH = 24 * _HOUR
_UNITS = {
    name: Interval(*size)
    for names, size in {
        "millennium millennia mil mils": (12_000, 0, 0),
        "century centuries cent c": (1200, 0, 0),
        "decade decades dec decs": (120, 0, 0),
        "year years yr yrs y": (12, 0, 0),
        "month months mon mons": (1, 0, 0),
        "week weeks w": (0, 7, 0),
        "day days d": (0, 1, 0),
        "hour hours hr hrs h": (0, 0, _HOUR),
        "minute minutes min mins m": (0, 0, _MINUTE),
        "second seconds sec secs s": (0, 0, _SECOND),
        "millisecond milliseconds msec msecs ms": (0, 0, 1000),
        "microsecond microseconds usec usecs us": (0, 0, 1),
    }.items()
    for name in names.split()
}
_MAX_LENGTH = 256
_NUMBER = r"(?:\d++\.?\d*+|\.\d++)"
_FIELD = re.compile(
    rf"""[\s,]*+ (?P<sign>[+-]?) \s*+
         (?: (?P<hour>\d+) : (?P<minute>\d+) (?: : (?P<second>{_NUMBER}) )?
           | (?P<year>\d+) - (?P<month>\d+) (?!\S)
           | (?P<amount>{_NUMBER}) (?!-) \s*+ (?P<unit>[a-z]*+) ) (?![.:])""",
    re.VERBOSE | re.ASCII,
)
_ISO = re.compile(
    "P(?=.)(?:{0}Y)?(?:{0}M)?(?:{0}W)?(?:{0}D)?(?:T(?:{0}H)?(?:{0}M)?(?:{0}S)?)?".format(
        f"(-?{_NUMBER})"
    ),
    re.ASCII,
)
_ISO_UNITS = ("year", "month", "week", "day", "hour", "minute", "second")


def _fields(text: str) -> Iterator[tuple[Fraction, str]]:
    """The amounts and units that the text lists."""
    if iso := _ISO.fullmatch(text):
        yield from (
            (Fraction(n), unit) for n, unit in zip(iso.groups(), _ISO_UNITS, strict=True) if n
        )
        return
    text = text.strip(SPACE).lower().removeprefix("@")
    direction = -1 if text.endswith(" ago") else 1
    text = text.removesuffix(" ago").rstrip(SPACE)
    while True:
        match = _FIELD.match(text)
        if not match:
            raise ValueError
        sign = -direction if match["sign"] == "-" else direction
        text = text[match.end() :]
        if match["amount"]:
            unit = match["unit"] or _implied_unit(text)
            yield sign * Fraction(match["amount"]), unit
        for unit, limit in ("year", 0), ("month", 12), ("hour", 0), ("minute", 60), ("second", 61):
            if match[unit] or (match["hour"] and unit == "second"):
                amount = Fraction(match[unit] or 0)
                if limit and amount >= limit:
                    raise OverflowError
                yield sign * amount, unit
        if not text:
            return


def _implied_unit(rest: str) -> str:
    """A bare number counts seconds at the end, and days before a time."""
    if not rest:
        return "second"
    following = _FIELD.match(rest)
    if following and following["hour"]:
        return "day"
    raise ValueError


def _add_up(fields: Iterator[tuple[Fraction, str]]) -> Interval:
    """Fractions spill into smaller units, but those of years stop at months."""
    months = days = microseconds = 0
    seen = set()
    for amount, name in fields:
        unit = _UNITS.get(name)
        if unit is None or unit in seen:
            raise ValueError
        seen.add(unit)
        in_months = round(amount * unit.months) if unit.months > 1 else amount * unit.months
        in_days = amount * unit.days + (in_months - int(in_months)) * 30
        months += int(in_months)
        days += int(in_days)
        spill = amount * unit.microseconds + (in_days - int(in_days)) * _DAY_LENGTH
        microseconds += int(spill) + round(spill - int(spill))
    return Interval(months, days, microseconds)


def _read_interval(text: str, _: Style) -> Interval:
    try:
        if len(text) > _MAX_LENGTH:
            raise ValueError
        value = _add_up(_fields(text))
        _send_interval(value)
    except ValueError:
        message = f"invalid input syntax for type interval: {quoted(text)}"
        raise SqlError(State.INVALID_DATETIME_FORMAT, message) from None
    except (OverflowError, struct.error):
        raise SqlError(
            State.INTERVAL_FIELD_OVERFLOW, f"interval field value out of range: {quoted(text)}"
        ) from None
    return value


def _write_interval(value: Interval, _: Style) -> bytes:
    years = int(value.months / 12)
    parts = []
    plus = ""  # a positive field shows its sign after a negative one
    for amount, unit in (years, "year"), (value.months - years * 12, "mon"), (value.days, "day"):
        if amount:
            parts.append(f"{plus if amount > 0 else ''}{amount} {unit}{'' if amount == 1 else 's'}")
            plus = "+" if amount < 0 else ""
    if value.microseconds or not parts:
        hours, rest = divmod(abs(value.microseconds), _HOUR)
        fraction = f".{rest % _SECOND:06}".rstrip("0").rstrip(".")
        sign = "-" if value.microseconds < 0 else plus
        parts.append(f"{sign}{hours:02}:{rest // _MINUTE:02}:{rest // _SECOND % 60:02}{fraction}")
    return " ".join(parts).encode()


def _receive_interval(data: bytes) -> Interval:
    microseconds, days, months = unpack(">qii", data, "interval")
    return Interval(months, days, microseconds)


def _send_interval(value: Interval) -> bytes:
    return struct.pack(">qii", value.microseconds, value.days, value.months)


INTERVAL = PgType(
    1186,
    "interval",
    "interval",
    16,
    _read_interval,
    _write_interval,
    _receive_interval,
    _send_interval,
)


def microseconds(time: datetime | Interval) -> int:
    """A time since 1970, or an interval, in microseconds. A month is 30 days, as in PostgreSQL."""
    if isinstance(time, datetime):
        return (time - _UNIX_EPOCH) // MICROSECOND
    return (time.months * 30 + time.days) * _DAY_LENGTH + time.microseconds
