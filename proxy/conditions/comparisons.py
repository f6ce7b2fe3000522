"""Comparisons of what a row holds with a value that the column's type may be unable to hold."""

import math
from collections.abc import Iterable
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from typing import Any

import numpy as np

from proxy.catalog.schema import Field, Storage
from proxy.conditions.filters import (
    NEVER,
    Filter,
    Like,
    Operator,
    Scalar,
    all_of,
    any_of,
    compare,
    holds,
    is_null,
    one_of,
)
from proxy.errors import NotNative
from proxy.expressions.times import in_range, midnight

_LIMITS = {Storage.INT8: 2**7, Storage.INT16: 2**15, Storage.INT32: 2**31, Storage.INT64: 2**63}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Comparison:
    """A column whose values Milvus compares as PostgreSQL does. No value given here is NULL."""

    def stored(self, value: Any) -> Iterable[Scalar]:
        """What a row may hold to be equal to the value."""
        return (value,)

    def order(self, subject: Any, operator: Operator, value: Any) -> Filter:
        return compare(subject, operator, value)

    def null(self, subject: Any, negated: bool = False) -> Filter:
        return is_null(subject, negated)

    def like(self, subject: Any, pattern: str, negated: bool) -> Filter:
        return Like(subject, pattern, negated)

    def among(self, subject: Any, values: Iterable[Any], negated: bool) -> Filter:
        return one_of(subject, [each for value in values for each in self.stored(value)], negated)

    def compare(self, subject: Any, operator: Operator, value: Any) -> Filter:
        if operator not in ("=", "<>"):
            return self.order(subject, operator, value)
        stored = tuple(self.stored(value))
        if len(stored) == 1:
            return compare(subject, operator, stored[0])
        return one_of(subject, stored, operator == "<>")


class Booleans(Comparison):
    def order(self, subject: Any, operator: Operator, value: Any) -> Filter:
        truths = [each for each in (False, True) if holds(each, operator, value)]
        return any_of(*(self.compare(subject, "=", each) for each in truths))

    def among(self, subject: Any, values: Iterable[Any], negated: bool) -> Filter:
        truths = {False, True} - set(values) if negated else set(values)
        return any_of(*(self.compare(subject, "=", each) for each in truths))


class Moments(Comparison):
    def stored(self, value: datetime) -> Iterable[Scalar]:
        return (value.astimezone(UTC),)  # in a zone, Python takes a repeated hour for one


class Days(Comparison):
    """A timestamp cast to date. Its subject is the field and the zone whose days are meant."""

    def compare(self, subject: tuple[Field, tzinfo], operator: Operator, value: date) -> Filter:
        field, zone = subject
        start, end = (in_range(midnight)(value, days, zone) for days in (0, 1))
        before, after = compare(field, "<", start), compare(field, ">=", end)
        since, until = compare(field, ">=", start), compare(field, "<", end)
        if operator in ("=", "<>"):
            return all_of(since, until) if operator == "=" else any_of(before, after)
        return {"<": before, "<=": until, ">": after, ">=": since}[operator]

    def among(self, subject: Any, values: Iterable[Any], negated: bool) -> Filter:
        if negated:
            return all_of(
                self.null(subject, True), *(self.compare(subject, "<>", each) for each in values)
            )
        return any_of(*(self.compare(subject, "=", each) for each in values))

    def null(self, subject: tuple[Field, tzinfo], negated: bool = False) -> Filter:
        return is_null(subject[0], negated)


class Integers(Comparison):
    def __init__(self, storage: Storage) -> None:
        self._limit = _LIMITS[storage]

    def stored(self, value: int | float | Decimal) -> Iterable[Scalar]:
        return (int(value),) if self._is_inside(value) and value == int(value) else ()

    def order(self, subject: Field, operator: Operator, value: Any) -> Filter:
        if not self._is_inside(value):
            return is_null(subject, negated=True) if holds(0, operator, value) else NEVER
        floor = math.floor(value)
        return compare(subject, operator if floor == value else _FROM_BELOW[operator], floor)

    def _is_inside(self, value: Any) -> bool:
        if isinstance(value, float) and 2**53 <= abs(value) <= self._limit:
            raise NotNative(
                f"Milvus cannot compare a bigint column with the floating-point number {value}",
                hint="Cast the number to bigint or numeric.",
            )
        return bool(value == value and -self._limit <= value < self._limit)


class Reals(Comparison):
    """A float4 column, which PostgreSQL widens to compare it with any other type."""

    def stored(self, value: float) -> Iterable[Scalar]:
        return (value,) if not math.isfinite(value) or _real_below(value) == value else ()

    def order(self, subject: Field, operator: Operator, value: float) -> Filter:
        if self.stored(value):
            return compare(subject, operator, value)
        return compare(subject, _FROM_BELOW[operator], _real_below(value))


# The operator to use with the nearest storable value below one that cannot be stored.
_FROM_BELOW: dict[Operator, Operator] = {"<": "<=", "<=": "<=", ">": ">", ">=": ">"}


def _real_below(value: float) -> float:
    if abs(value) > _LARGEST_FLOAT:
        return _LARGEST_FLOAT if value > 0 else -math.inf
    nearest = np.float32(value)
    return float(nearest if float(nearest) <= value else np.nextafter(nearest, np.float32("-inf")))


COMPARISONS: dict[Storage, Comparison] = {
    **{storage: Integers(storage) for storage in _LIMITS},
    Storage.BOOL: Booleans(),
    Storage.FLOAT: Reals(),
    Storage.DOUBLE: Comparison(),
    Storage.VARCHAR: Comparison(),
    Storage.TIMESTAMPTZ: Moments(),
}
