"""Filters: the rows for which a SQL condition is TRUE.

NOT is pushed to the leaves, so AND and OR need only two truth values. A leaf never matches a row
whose subject is NULL, negated or not; `IsNull` alone does. Values have the type of their column,
and are ordered as in PostgreSQL: NaN equals itself and is greater than any other number.
"""

import operator as python
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from proxy.catalog.schema import Field

Operator = Literal["=", "<>", "<", "<=", ">", ">="]
TEXT_MATCHES = ("text_match", "phrase_match")  # the functions that only Milvus has
Scalar = bool | int | float | str | datetime

_TESTS: dict[Operator, Callable[[Any, Any], bool]] = {
    "=": python.eq,
    "<>": python.ne,
    "<": python.lt,
    "<=": python.le,
    ">": python.gt,
    ">=": python.ge,
}
NEGATED: dict[Operator, Operator] = {
    "=": "<>",
    "<>": "=",
    "<": ">=",
    "<=": ">",
    ">": "<=",
    ">=": "<",
}
MIRRORED: dict[Operator, Operator] = {
    "=": "=",
    "<>": "<>",
    "<": ">",
    "<=": ">=",
    ">": "<",
    ">=": "<=",
}


def holds(left: Any, operator: Operator, right: Any) -> bool:
    """Compare two values in PostgreSQL's order."""
    if left != left or right != right:
        left, right = left != left, right != right
    return _TESTS[operator](left, right)


@dataclass(frozen=True, slots=True)
class Path:
    """A place inside a JSON field or a dynamic key.

    What it holds is unequal to values of other JSON types, and neither less nor greater.
    """

    field: Field
    keys: tuple[str | int, ...]


Subject = Field | Path


@dataclass(frozen=True, slots=True)
class Compare:
    subject: Subject
    operator: Operator
    value: Scalar


@dataclass(frozen=True, slots=True)
class CompareFields:
    left: Field
    operator: Operator
    right: Field


@dataclass(frozen=True, slots=True)
class OneOf:
    subject: Subject
    values: tuple[Scalar, ...]  # at least one
    negated: bool


@dataclass(frozen=True, slots=True)
class IsNull:
    subject: Subject  # a Path is null where it is missing, or holds JSON's null
    negated: bool


@dataclass(frozen=True, slots=True)
class Like:
    subject: Subject
    pattern: str  # a backslash escapes %, _ or itself, and nothing else
    negated: bool


@dataclass(frozen=True, slots=True)
class Contains:
    """An array field holds all of the values, or any of them."""

    field: Field
    quantifier: Literal["all", "any"]
    values: tuple[Scalar, ...]  # at least one
    negated: bool


@dataclass(frozen=True, slots=True)
class IsEmpty:
    field: Field  # an array
    negated: bool


@dataclass(frozen=True, slots=True)
class TextMatch:
    field: Field
    text: str
    negated: bool
    slop: int | None = None  # for a phrase: how many moves may bring its words into place


@dataclass(frozen=True, slots=True)
class AllOf:
    filters: tuple["Filter", ...]


@dataclass(frozen=True, slots=True)
class AnyOf:
    filters: tuple["Filter", ...]


@dataclass(frozen=True, slots=True)
class Guarded:
    """A filter that is exact only if no row matches `misread`."""

    filter: "Filter"
    misread: "Filter"
    problem: str


Leaf = Compare | CompareFields | OneOf | IsNull | Like | Contains | IsEmpty | TextMatch
Filter = Leaf | AllOf | AnyOf | Guarded

ALWAYS: Filter = AllOf(())
NEVER: Filter = AnyOf(())


def all_of(*filters: Filter) -> Filter:
    return _join(AllOf, filters, neutral=ALWAYS, decisive=NEVER)


def any_of(*filters: Filter) -> Filter:
    return _join(AnyOf, filters, neutral=NEVER, decisive=ALWAYS)


def _join(
    kind: type[AllOf | AnyOf], filters: Iterable[Filter], neutral: Filter, decisive: Filter
) -> Filter:
    parts: list[Filter] = []
    for each in filters:
        if each is decisive:
            return decisive
        if isinstance(each, kind):
            parts.extend(each.filters)
        else:
            parts.append(each)
    if not parts:
        return neutral
    return parts[0] if len(parts) == 1 else kind(tuple(parts))


def compare(field: Subject, operator: Operator, value: Scalar) -> Filter:
    return Compare(field, operator, value)


def one_of(field: Subject, values: Iterable[Scalar], negated: bool = False) -> Filter:
    # A path may be asked for both 1 and true, which a dict takes for one.
    if distinct := tuple(values if isinstance(field, Path) else dict.fromkeys(values)):
        return OneOf(field, distinct, negated)
    return is_null(field, negated=True) if negated else NEVER


def is_number_or_boolean(path: Path) -> Filter:
    numbers = compare(path, "<", 0), compare(path, ">=", 0)
    return any_of(*numbers, compare(path, "=", True), compare(path, "=", False))


def is_null(field: Subject, negated: bool = False) -> Filter:
    if isinstance(field, Path) or field.nullable:
        return IsNull(field, negated)
    return ALWAYS if negated else NEVER
