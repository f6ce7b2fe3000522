"""date, timestamp and timestamptz: written as ISO, and read in the order of DateStyle too."""

import re
import struct
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo

from proxy.errors import SqlError, State
from proxy.pgtypes.base import SPACE, PgType, Style, quoted, unpack
from proxy.pgtypes.timezones import from_local, in_zone, offset_of, out_of_years, parse_timezone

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
        return timezone(offset_of(*match.groups()))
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
        raise out_of_years()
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
        raise out_of_years() from None


def _read_date(text: str, style: Style) -> date:
    return _parse(text, "date", style)[0]


def _write_date(value: date, _: Style) -> bytes:
    return value.isoformat().encode()


def _receive_date(data: bytes) -> date:
    return _since_epoch(unpack(">i", data, "date")[0], _DAY).date()


def _send_date(value: date) -> bytes:
    return struct.pack(">i", value.toordinal() - EPOCH.toordinal())


def _read_timestamp(text: str, style: Style) -> datetime:
    return _parse(text, "timestamp", style)[1]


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


def _receive_timestamptz(data: bytes) -> datetime:
    return _receive_timestamp(data).replace(tzinfo=UTC)


def _send_timestamptz(value: datetime) -> bytes:
    return _send_timestamp(in_zone(value, UTC).replace(tzinfo=None))


DATE = PgType(1082, "date", "date", 4, _read_date, _write_date, _receive_date, _send_date)
TIMESTAMP = PgType(
    1114,
    "timestamp",
    "timestamp without time zone",
    8,
    _read_timestamp,
    _write_timestamp,
    _receive_timestamp,
    _send_timestamp,
)
TIMESTAMPTZ = PgType(
    1184,
    "timestamptz",
    "timestamp with time zone",
    8,
    _read_timestamptz,
    _write_timestamptz,
    _receive_timestamptz,
    _send_timestamptz,
)
MOMENTS = (DATE, TIMESTAMP, TIMESTAMPTZ)  # each converts implicitly to those after it
