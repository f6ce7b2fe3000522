"""PostgreSQL's arithmetic on dates, timestamps and intervals."""

from calendar import monthrange
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Any

from proxy.errors import NotNative, SqlError, State
from proxy.pgtypes import Interval
from proxy.pgtypes.timezones import from_local

_DAY = 86_400_000_000  # microseconds
_MONTH = 30  # days, wherever an interval has no date to stand on
_MIDNIGHT: dict[str, Any] = {"hour": 0, "minute": 0, "second": 0, "microsecond": 0}
_CLOCK_UNITS: dict[str, dict[str, Any]] = {
    "second": {"microsecond": 0},
    "minute": {"second": 0, "microsecond": 0},
    "hour": {"minute": 0, "second": 0, "microsecond": 0},
}
_CALENDAR_UNITS: dict[str, Callable[[datetime], datetime]] = {
    "day": lambda day: day,
    "week": lambda day: day - timedelta(day.weekday()),
    "month": lambda day: day.replace(day=1),
    "quarter": lambda day: day.replace(month=day.month - (day.month - 1) % 3, day=1),
    "year": lambda day: day.replace(month=1, day=1),
}


def in_range(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (OverflowError, ValueError):
            raise SqlError(State.DATETIME_FIELD_OVERFLOW, "date or time out of range") from None

    return checked


def shift(moment: datetime, by: Interval, zone: tzinfo | None = None) -> datetime:
    """Months and days move the clock on the wall; the rest is time that passes."""
    if by.months:
        moment = _on_the_wall(moment, zone, lambda wall: _add_months(wall, by.months))
    if by.days:
        moment = _on_the_wall(moment, zone, lambda wall: wall + timedelta(by.days))
    return (moment.astimezone(UTC) if zone else moment) + timedelta(microseconds=by.microseconds)


def truncate(unit: str, moment: datetime, zone: tzinfo | None = None) -> datetime:
    unit = unit.lower().removesuffix("s")
    if fields := _CLOCK_UNITS.get(unit):
        if zone is None:
            return moment.replace(**fields)
        return moment.astimezone(zone).replace(**fields).astimezone(UTC)
    if start := _CALENDAR_UNITS.get(unit):
        return _on_the_wall(moment, zone, lambda wall: start(wall.replace(**_MIDNIGHT)))
    units = ", ".join(_CLOCK_UNITS | _CALENDAR_UNITS)
    raise NotNative(f'date_trunc unit "{unit}" is not supported here', hint=f"Use one of {units}.")


def midnight(day: date, days_later: int, zone: tzinfo) -> datetime:
    """The first moment of a day."""
    return datetime.combine(day + timedelta(days_later), time(), zone).astimezone(UTC)


def between(later: datetime, earlier: datetime) -> Interval:
    if later.tzinfo:
        later, earlier = later.astimezone(UTC), earlier.astimezone(UTC)
    days, rest = divmod(abs(later - earlier) // timedelta(microseconds=1), _DAY)
    return Interval(0, days, rest) if later >= earlier else Interval(0, -days, -rest)


def add(left: Interval, right: Interval) -> Interval:
    return _interval(
        left.months + right.months, left.days + right.days, left.microseconds + right.microseconds
    )


def opposite(span: Interval) -> Interval:
    return _interval(-span.months, -span.days, -span.microseconds)


def multiply(span: Interval, factor: float) -> Interval:
    return _scaled(span, lambda part: part * factor)


def divide(span: Interval, divisor: float) -> Interval:
    if divisor == 0:
        raise SqlError(State.DIVISION_BY_ZERO, "division by zero")
    return _scaled(span, lambda part: part / divisor)


def _scaled(span: Interval, scale: Callable[[int], float]) -> Interval:
    """Fractions of a month spill into days, and fractions of a day into time."""
    months, days = scale(span.months), scale(span.days)
    spilt_days = round((months - int(months)) * _MONTH, 6)
    seconds = round((days - int(days) + spilt_days - int(spilt_days)) * 86_400, 6)
    carried = int(seconds / 86_400)
    micros = round(scale(span.microseconds) + (seconds - carried * 86_400) * 1e6)
    return _interval(int(months), int(days) + int(spilt_days) + carried, micros)


def _interval(months: int, days: int, microseconds: int) -> Interval:
    if max(abs(months), abs(days)) >= 2**31 or abs(microseconds) >= 2**63:
        raise SqlError(State.DATETIME_FIELD_OVERFLOW, "interval out of range")
    return Interval(months, days, microseconds)


def _add_months(wall: datetime, months: int) -> datetime:
    year, month = divmod(wall.year * 12 + wall.month - 1 + months, 12)
    return wall.replace(year, month + 1, min(wall.day, monthrange(year, month + 1)[1]))


def _on_the_wall(
    moment: datetime, zone: tzinfo | None, change: Callable[[datetime], datetime]
) -> datetime:
    if zone is None:
        return change(moment)
    return from_local(change(moment.astimezone(zone).replace(tzinfo=None, fold=0)), zone)
