"""EXPLAIN's options."""

from collections.abc import Sequence
from dataclasses import dataclass

from proxy.errors import SqlError, State, suggest
from sqlparse_ext.statements import ExplainOption

# The second row asks for what Milvus does not tell, or what is always shown.
_SWITCHES = (
    *("analyze", "timing", "summary"),
    *("verbose", "costs", "buffers", "settings", "wal", "memory"),
)
_TRUTHS = {
    None: True,
    "true": True,
    "on": True,
    "1": True,
    "false": False,
    "off": False,
    "0": False,
}


@dataclass(frozen=True, slots=True)
class Options:
    analyze: bool
    timing: bool
    summary: bool
    json: bool
    key: ExplainOption | None


def read_options(written: Sequence[ExplainOption]) -> Options:
    given = {each.name: each for each in written}
    known = (*_SWITCHES, "format", "key")
    for name, option in given.items():
        if name not in known:
            raise SqlError(
                State.SYNTAX_ERROR,
                f'unrecognized EXPLAIN option "{name}"',
                position=option.position,
                hint=suggest(name, known),
            )
        if name not in _SWITCHES and option.value is None:
            raise SqlError(
                State.SYNTAX_ERROR, f"{name} requires a parameter", position=option.position
            )
    on = {name: _truth(given[name]) for name in _SWITCHES if name in given}
    analyze, key = on.get("analyze", False), given.get("key")
    if not analyze and (needy := key or (given["timing"] if on.get("timing") else None)):
        raise SqlError(
            State.INVALID_PARAMETER_VALUE,
            f"EXPLAIN option {needy.name.upper()} requires ANALYZE",
            position=needy.position,
        )
    json = "format" in given and _is_json(given["format"])
    return Options(analyze, on.get("timing", analyze), on.get("summary", analyze), json, key)


def _truth(option: ExplainOption) -> bool:
    truth = _TRUTHS.get(option.value and option.value.lower())
    if truth is None:
        raise SqlError(
            State.SYNTAX_ERROR, f"{option.name} requires a Boolean value", position=option.position
        )
    return truth


def _is_json(option: ExplainOption) -> bool:
    name = (option.value or "").lower()
    if name not in ("text", "json"):
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED
            if name in ("xml", "yaml")
            else State.INVALID_PARAMETER_VALUE,
            f'EXPLAIN has no format "{option.value}" here',
            position=option.position,
            hint="The formats are TEXT and JSON.",
        )
    return name == "json"
