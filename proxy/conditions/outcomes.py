"""For each kind of predicate, the rows where it comes out TRUE, FALSE or NULL.

Each function takes what is known at plan time, then the outcome, then the bound operands.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

from proxy.catalog.schema import Field, Storage
from proxy.conditions.comparisons import COMPARISONS, Comparison
from proxy.conditions.filters import (
    ALWAYS,
    NEGATED,
    NEVER,
    CompareFields,
    Contains,
    Filter,
    IsEmpty,
    Operator,
    Scalar,
    Subject,
    TextMatch,
    all_of,
    any_of,
    holds,
    is_null,
)
from proxy.errors import NotNative, SqlError, State
from proxy.pgtypes import Interval
from proxy.pgtypes.intervals import microseconds

Outcome = bool | None


def fixed(outcome: Outcome, value: Outcome) -> Filter:
    """A predicate that has the same value for every row."""
    return ALWAYS if value is outcome else NEVER


def constants(operator: Operator, outcome: Outcome, left: Any, right: Any) -> Filter:
    if left is None or right is None:
        return fixed(outcome, None)
    if isinstance(left, Interval):
        left, right = microseconds(left), microseconds(right)
    return fixed(outcome, holds(left, operator, right))


def comparison(
    comparison: Comparison,
    operator: Operator,
    outcome: Outcome,
    subject: Subject | None,
    value: Any,
) -> Filter:
    if subject is None or value is None:
        return fixed(outcome, None)
    if outcome is None:
        return comparison.null(subject)
    return comparison.compare(subject, operator if outcome else NEGATED[operator], value)


def fields(operator: Operator, outcome: Outcome, left: Field, right: Field) -> Filter:
    if outcome is None:
        return any_of(is_null(left), is_null(right))
    operator = operator if outcome else NEGATED[operator]
    if left.storage is not Storage.BOOL:
        return CompareFields(left, operator, right)
    booleans = COMPARISONS[Storage.BOOL]
    return any_of(
        *(
            all_of(booleans.compare(right, "=", each), booleans.compare(left, operator, each))
            for each in (False, True)
        )
    )


def null_test(comparison: Comparison, outcome: Outcome, subject: Subject | None) -> Filter:
    if subject is None or outcome is None:
        return fixed(outcome, True)
    return comparison.null(subject, negated=not outcome)


def membership(
    comparison: Comparison, outcome: Outcome, subject: Subject | None, values: Sequence[Any] | None
) -> Filter:
    """`subject = ANY (values)`."""
    if values is not None and not values:
        return fixed(outcome, False)
    if subject is None or values is None:
        return fixed(outcome, None)
    present = [each for each in values if each is not None]
    if outcome:
        return comparison.among(subject, present, False)
    # A row that equals none of the values is FALSE, or NULL if one of them is.
    missed = (len(present) < len(values)) == (outcome is None)
    rows = comparison.among(subject, present, True) if missed else NEVER
    return any_of(rows, comparison.null(subject)) if outcome is None else rows


def like(
    comparison: Comparison, outcome: Outcome, subject: Subject | None, pattern: str | None
) -> Filter:
    if subject is None or pattern is None:
        return fixed(outcome, None)
    if outcome is None:
        return comparison.null(subject)
    if pattern and not pattern.strip("%"):
        return comparison.null(subject, negated=True) if outcome else NEVER
    return comparison.like(subject, pattern, not outcome)


def standard_pattern(pattern: str, escape: str = "\\") -> str:
    """The pattern with a backslash before a literal %, _ or backslash, and nowhere else."""
    if len(escape) > 1:
        raise SqlError(
            State.INVALID_ESCAPE_SEQUENCE,
            "invalid escape string",
            hint="Escape string must be empty or one character.",
        )
    written, characters = [], iter(pattern)
    for character in characters:
        if character != escape:
            written.append("\\\\" if character == "\\" else character)
        elif (escaped := next(characters, None)) is None:
            raise SqlError(
                State.INVALID_ESCAPE_SEQUENCE, "LIKE pattern must not end with escape character"
            )
        else:
            written.append(f"\\{escaped}" if escaped in "%_\\" else escaped)
    return "".join(written)


def text_match(outcome: Outcome, field: Field, text: str | None) -> Filter:
    if text is None:
        return fixed(outcome, None)
    return is_null(field) if outcome is None else TextMatch(field, text, not outcome)


def phrase_match(outcome: Outcome, field: Field, text: str | None, slop: int | None) -> Filter:
    if text is None or slop is None:
        return fixed(outcome, None)
    if slop < 0:
        raise SqlError(State.INVALID_PARAMETER_VALUE, "the slop of phrase_match cannot be negative")
    return is_null(field) if outcome is None else TextMatch(field, text, not outcome, slop)


def containment(
    quantifier: Literal["all", "any"], outcome: Outcome, field: Field, values: Sequence[Any] | None
) -> Filter:
    """`field @> values`, or `field && values`."""
    if values is None:
        return fixed(outcome, None)
    if outcome is None:
        return is_null(field)
    stored = _elements(field, values)
    if stored and (quantifier == "any" or len(stored) == len(values)):
        return Contains(field, quantifier, tuple(dict.fromkeys(stored)), not outcome)
    result = quantifier == "all" and not values
    return is_null(field, negated=True) if result is outcome else NEVER


def element(outcome: Outcome, field: Field, value: Any) -> Filter:
    """`value = ANY (field)`."""
    if value is not None:
        return containment("any", outcome, field, [value])
    if outcome is None:
        return any_of(is_null(field), IsEmpty(field, negated=True))
    return NEVER if outcome else IsEmpty(field, negated=False)


def _elements(field: Field, values: Sequence[Any]) -> list[Scalar]:
    assert field.element
    comparison = COMPARISONS[field.element]
    stored = [each for value in values if value is not None for each in comparison.stored(value)]
    if any(isinstance(each, float) and not math.isfinite(each) for each in stored):
        raise NotNative("Milvus cannot look for NaN or infinity in an array")
    return stored
