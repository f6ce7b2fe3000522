"""Filters applied to rows that Milvus does not have yet."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from proxy.catalog.schema import DYNAMIC_FIELD, Field
from proxy.conditions import filters
from proxy.conditions.filters import Filter, Operator, Path, Subject, holds
from proxy.errors import SqlError, State

Row = Mapping[str, Any]


def matches(where: Filter, row: Row) -> bool:
    match where:
        case filters.AllOf(parts):
            return all(matches(each, row) for each in parts)
        case filters.AnyOf(parts):
            return any(matches(each, row) for each in parts)
        case filters.Guarded(exact, misread, problem):
            if matches(misread, row):
                raise _refusal(problem)
            return matches(exact, row)
        case filters.IsNull(subject, negated):
            return (_value(subject, row) is None) != negated
        case filters.CompareFields(left, operator, right):
            return _compare(row[left.name], operator, row[right.name])
        case filters.Compare(subject, operator, value):
            return _compare(_value(subject, row), operator, value)
        case filters.OneOf(subject, values, negated):
            held = _value(subject, row)
            return held is not None and any(_compare(held, "=", v) for v in values) != negated
        case filters.Like(subject, pattern, negated):
            held = _value(subject, row)
            return held is not None and (isinstance(held, str) and _like(held, pattern)) != negated
        case filters.Contains(field, quantifier, values, negated):
            test, held = all if quantifier == "all" else any, row[field.name]
            return held is not None and test(each in held for each in values) != negated
        case filters.IsEmpty(field, negated):
            return row[field.name] is not None and (not row[field.name]) != negated
    raise _refusal("only Milvus can evaluate text_match and phrase_match")


def _refusal(problem: str) -> SqlError:
    return SqlError(
        State.FEATURE_NOT_SUPPORTED,
        "cannot apply this condition to the rows that this transaction has written",
        detail=problem,
        hint="Commit first.",
    )


def _value(subject: Subject, row: Row) -> Any:
    field, keys = (subject.field, subject.keys) if isinstance(subject, Path) else (subject, ())
    if isinstance(subject, Field) and not field.dynamic:
        return row[field.name]
    value = json.loads(row[DYNAMIC_FIELD if field.dynamic else field.name] or "null")
    for key in (field.name, *keys) if field.dynamic else keys:
        if isinstance(value, list) and isinstance(key, int):
            value = value[key] if -len(value) <= key < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def _compare(left: Any, operator: Operator, right: Any) -> bool:
    if left is None or right is None:
        return False
    if type(left) is type(right) or {type(left), type(right)} == {int, float}:
        return holds(left, operator, right)
    return operator == "<>"


def _like(text: str, pattern: str) -> bool:
    return _expression(pattern).fullmatch(text) is not None


@lru_cache(maxsize=64)
def _expression(pattern: str) -> re.Pattern[str]:
    runs = [""]
    for symbol in re.findall(r"\\?.", pattern, re.DOTALL):
        if symbol == "%":
            runs.append("")
        else:
            runs[-1] += "." if symbol == "_" else re.escape(symbol[-1])
    # The first fit of each inner run will do. Trying the others would take exponential time.
    inner = "".join(f"(?>.*?{run})" for run in runs[1:-1])
    return re.compile(runs[0] + inner + (f".*{runs[-1]}" if runs[1:] else ""), re.DOTALL)
