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
        case filters.Holds(path, "nothing"):
            return _value(path, row) is None
        case filters.Holds(path, what):
            return what == "container" and isinstance(_value(path, row), list | dict)
        case filters.IsNull(subject, negated):
            return (_value(subject, row) is None) != negated
        case filters.CompareFields(left, operator, right):
            return _compare(row[left.name], operator, row[right.name])
        case filters.Compare(subject, operator, value):
            return _compare(_value(subject, row), operator, value)
        case filters.OneOf(subject, values, negated):
            found = _value(subject, row)
            return found is not None and any(_compare(found, "=", v) for v in values) != negated
        case filters.Like(subject, pattern, negated):
            found = _value(subject, row)
            return isinstance(found, str) and is_like(found, pattern) != negated
        case filters.Contains(subject, quantifier, values, negated):
            test, found = all if quantifier == "all" else any, _value(subject, row)
            return isinstance(found, list) and test(each in found for each in values) != negated
        case filters.IsEmpty(field, negated):
            return row[field.name] is not None and (not row[field.name]) != negated
    raise SqlError(
        State.FEATURE_NOT_SUPPORTED,
        "cannot apply this condition to the rows that this transaction has written",
        detail="Only Milvus can evaluate text_match and phrase_match.",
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
    if type(left) is type(right):
        return holds(left, operator, right)
    if {type(left), type(right)} == {int, float}:  # in JSON, Milvus compares them as doubles
        return holds(float(str(left)), operator, float(str(right)))
    return operator == "<>"


def is_like(text: str, pattern: str) -> bool:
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
