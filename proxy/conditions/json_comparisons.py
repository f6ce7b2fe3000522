"""Comparisons with what lies at a path in JSON, whose type may differ from row to row."""

import json
import math
import re
import sys
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import orjson

from proxy.conditions.comparisons import Booleans, Comparison
from proxy.conditions.filters import (
    Filter,
    Guarded,
    Like,
    Operator,
    Path,
    Scalar,
    all_of,
    any_of,
    compare,
    holds,
    is_number_or_boolean,
)
from proxy.conditions.numerals import compare_numerals, within
from proxy.errors import NotNative

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_NUMBER_PATTERN = re.compile(r"[-%_.]*[0-9][0-9%_.]*")
_BOOLEANS = {"true": True, "false": False}
_STARTS_OTHER_JSON = frozenset("-0123456789tf[{%_\\")
# Other ways to spell a number in PostgreSQL: 007, +7, .7, 7e0, with spaces, NaN, Infinity.
_ODD_NUMERALS = ("%e%", "%E%", "% ", "%.", ".%", "-.%", "-i%", "-I%")
_LEADING_ZEROS = (("00", "0:"), ("-00", "-0:"))


class JsonTexts(Comparison):
    """`->>`, which reads the number 1 and the string "1" alike."""

    def stored(self, value: str) -> Iterable[Scalar]:
        if value in _BOOLEANS:
            return value, _BOOLEANS[value]
        if _NUMBER.fullmatch(value):
            number = _number(Decimal(value))
            written = format(Decimal(repr(float(number) if "." in value else number)), "f")
            return (value, number) if written == value else (value,)
        if value[:1] in ("[", "{") and _is_json(value):
            raise _containers()
        return (value,)

    def order(self, subject: Path, operator: Operator, value: str) -> Filter:
        if _NUMBER.fullmatch(value):
            raise _numbers_as_text()
        return _if_all_strings(subject, compare(subject, operator, value))

    def like(self, subject: Path, pattern: str, negated: bool) -> Filter:
        if _NUMBER_PATTERN.fullmatch(pattern):
            raise _numbers_as_text()
        like = super().like(subject, pattern, negated)
        if negated or pattern[:1] in _STARTS_OTHER_JSON:
            return _if_all_strings(subject, like)
        return like


class JsonNumbers(Comparison):
    """`->` cast to a number, or a dynamic key that meets one."""

    def stored(self, value: int | float | Decimal) -> Iterable[Scalar]:
        return (_number(value),) if math.isfinite(value) else ()

    def order(self, subject: Path, operator: Operator, value: Any) -> Filter:
        if math.isfinite(value):
            return compare(subject, operator, _number(value))
        sides: list[Operator] = ["<", ">="] if holds(0, operator, value) else []
        return any_of(*(compare(subject, side, 0) for side in sides))


class JsonNumerals(JsonNumbers):
    """`->>` cast to a number, which reads strings of digits too."""

    def __init__(self, fractions: bool) -> None:
        self._fractions = fractions

    def compare(self, subject: Path, operator: Operator, value: Any) -> Filter:
        if operator == "<>":
            numbers = any_of(self.order(subject, "<", value), self.order(subject, ">", value))
        else:
            numbers = super().compare(subject, operator, value)
        bound = Decimal(str(value) if math.isfinite(value) else float(value))
        test = any_of(numbers, compare_numerals(subject, operator, bound, self._fractions))
        return Guarded(test, _odd_numerals(subject), "a string there is no plain decimal number")

    def among(self, subject: Path, values: Iterable[Any], negated: bool) -> Filter:
        tests = [self.compare(subject, "<>" if negated else "=", each) for each in values]
        return all_of(self.null(subject, True), *tests) if negated else any_of(*tests)


class JsonBooleans(Booleans):
    """`->>` cast to boolean."""

    def stored(self, value: bool) -> Iterable[Scalar]:
        return value, str(value).lower(), int(value)

    def compare(self, subject: Path, operator: Operator, value: bool) -> Filter:
        if operator == "<>":
            operator, value = "=", not value
        words = [compare(subject, "<>", word) for word in _BOOLEANS]
        return Guarded(
            super().compare(subject, operator, value),
            all_of(compare(subject, ">=", ""), *words),
            'a string there is neither "true" nor "false"',
        )


class JsonValues(Comparison):
    """`->`, compared with jsonb."""

    def stored(self, value: str) -> Iterable[Scalar]:
        if value.lstrip()[:1] in "[{n":
            raise _containers()
        parsed = json.loads(value, parse_int=Decimal, parse_float=Decimal)
        if not isinstance(parsed, Decimal):
            return (parsed,)
        return (_number(parsed),) if math.isfinite(parsed) else ()


def _if_all_strings(subject: Path, test: Filter) -> Filter:
    # Newer servers find that other JSON types neither match a pattern nor fail to.
    unmatched = all_of(Like(subject, "_%", True), compare(subject, "<>", ""))
    others = any_of(unmatched, is_number_or_boolean(subject))
    return Guarded(test, others, "it reads as text a JSON value that is no string")


def _odd_numerals(subject: Path) -> Filter:
    return any_of(
        *(Like(subject, each, False) for each in _ODD_NUMERALS),
        *(within(subject, *span) for span in _LEADING_ZEROS),
        within(subject, "-", ":", negated=True),
    )


def _is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True


def _number(value: int | float | Decimal) -> int | float:
    if -(2**63) <= value < 2**63 and value == int(value):
        return int(value)
    return max(-sys.float_info.max, min(float(value), sys.float_info.max))


def _containers() -> NotNative:
    return NotNative(
        "Milvus cannot compare JSON with an array, an object or null",
        hint="Compare the strings, numbers and booleans inside it.",
    )


def _numbers_as_text() -> NotNative:
    return NotNative(
        "Milvus cannot order or match JSON numbers as text",
        hint="Compare them as numbers: (meta->>'year')::numeric > 2015.",
    )
