"""A dynamic key takes the type of what it is compared with, in the companion as in Milvus.

Only PostgreSQL knows the type of the other side, so the forms are tried in turn until one fits.
"""

from collections.abc import Iterator

from proxy.errors import SqlError, State
from proxy.relational.names import Names
from sqlparse_ext.outline import Comparison

_TEXT = "({0} #>> ARRAY[]::pg_catalog.text[])"
_IF_NUMBER = "WHEN pg_catalog.jsonb_typeof({0}) = 'number' THEN {0}::pg_catalog.numeric"
_NUMBER = f"CASE {_IF_NUMBER} END"
# What is no number is neither less nor more than one, but it does differ from it.
_NUMBER_OR_OTHER = f"CASE {_IF_NUMBER} WHEN {_TEXT} IS NOT NULL THEN 'NaN' END"
_BOOLEAN = f"({_TEXT}::pg_catalog.bool)"
_JSONB = "{0}"
_TIME = f"({_TEXT}::pg_catalog.timestamptz)"
_AFTER = {_NUMBER: _BOOLEAN, _NUMBER_OR_OTHER: _BOOLEAN, _BOOLEAN: _TIME, _TIME: _JSONB}


def key_forms(names: Names) -> dict[int, str]:
    """By the position of a key, the SQL to put around its jsonb value."""
    forms: dict[int, str] = {}
    for comparison in names.outline.comparisons:
        forms |= dict.fromkeys(comparison.cast, _TEXT)
        first = _number(comparison) if comparison.has_number else _TEXT
        forms |= dict.fromkeys(_untyped(names, comparison), first)
    return forms | names.retyped


def retype(names: Names, error: SqlError) -> dict[int, str]:
    """The next forms of the keys that an error is about."""
    forms, at = key_forms(names), error.position or 0
    if error.sqlstate == State.DATATYPE_MISMATCH and _is_key(names, at) and at not in forms:
        return {at: _BOOLEAN} if "must be type boolean" in error.message else {}
    if error.sqlstate != State.UNDEFINED_FUNCTION:
        return {}
    return {
        key: _number(comparison) if forms[key] == _TEXT else _AFTER[forms[key]]
        for comparison in names.outline.comparisons
        if at in comparison.positions
        for key in _untyped(names, comparison)
        if forms[key] != _JSONB
    }


def _number(comparison: Comparison) -> str:
    return _NUMBER_OR_OTHER if comparison.is_equality else _NUMBER


def _untyped(names: Names, comparison: Comparison) -> Iterator[int]:
    keys = [each for each in comparison.bare if _is_key(names, each)]
    if len(keys) < comparison.operands:  # among themselves they stay jsonb
        yield from keys


def _is_key(names: Names, position: int) -> bool:
    return position in names.lenient and names.lenient[position].field.dynamic
