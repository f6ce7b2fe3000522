"""A report as text for psql, or as JSON."""

from collections.abc import Iterator
from typing import Any

import orjson

from proxy.milvus.reads.outlines import Node

_LISTED = 8  # of a long list of template values
# These are in a node's first line.
_HEADING = ("Node Type", "Relation Name", "Input", "Column", "Actual Total Time", "Actual Rows")
# Each group shares a line.
_LINES = (
    ("Metric", "Index", "Limit", "Offset", "Group Limit", "Group Offset", "Round Decimal"),
    ("Group By", "Group Size", "Strict Group Size"),
    ("Candidates", "Overlap", "Scores"),
    ("Final Rows", "Percent of Final Score"),
)
_PHRASES = {"Scores": "{best} to {worst}", "Final Rows": "{found} of {of} ({alone} by it alone)"}


def as_json(report: Node) -> str:
    return orjson.dumps([_pruned(report)], option=orjson.OPT_INDENT_2).decode()


def as_text(report: Node) -> list[str]:
    report = _pruned(report)
    lines = list(_node(report["Plan"], "", "  "))
    for each in report.get("Keys", ()):
        lines.append(f"Key {each['Key']} of {each['Relation Name']}: {each['Verdict']}")
        lines += (f"  Branch {n}: {text}" for n, text in enumerate(each["Branches"], 1))
    if "Execution Time" in report:
        lines.append(f"Execution Time: {report['Execution Time']:.3f} ms")
    return lines


def _pruned(node: Node) -> Node:
    kept = {name: value for name, value in node.items() if value not in (None, "", [], {})}
    if "Plan" in kept:
        kept["Plan"] = _pruned(kept["Plan"])
    if "Plans" in kept:
        kept["Plans"] = list(map(_pruned, kept["Plans"]))
    return kept


def _node(node: Node, opening: str, indent: str) -> Iterator[str]:
    yield opening + _heading(node)
    lines: dict[str, list[str]] = {}
    for name in node:
        if name not in (*_HEADING, "Plans"):
            group = next((each for each in _LINES if name in each), (name,))
            lines[group[0]] = [
                f"{each}: {_value(each, node[each])}" for each in group if each in node
            ]
    for parts in lines.values():
        first, *rest = "  ".join(parts).splitlines()
        yield indent + first
        yield from (f"{indent}  {each}" for each in rest)
    for child in node.get("Plans", ()):
        yield from _node(child, f"{indent}->  ", f"{indent}      ")


def _heading(node: Node) -> str:
    heading: str = node["Node Type"]
    if subject := [node[name] for name in ("Relation Name", "Column") if name in node]:
        heading += f" on {'.'.join(subject)}"
    if "Input" in node:
        heading += f" as {node['Input']}"
    if "Actual Rows" in node:
        time = f"time={node['Actual Total Time']:.3f} ms " if "Actual Total Time" in node else ""
        heading += f"  (actual {time}rows={node['Actual Rows']})"
    return heading


def _value(name: str, value: Any) -> str:
    if name in _PHRASES:
        return _PHRASES[name].format_map(value)
    if isinstance(value, dict):
        return ", ".join(f"{key} = {_literal(each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(value)
    return value if isinstance(value, str) else _literal(value)


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        rest = [f"... {len(value) - _LISTED} more"] * (len(value) > _LISTED)
        return f"[{', '.join([*map(_literal, value[:_LISTED]), *rest])}]"
    return orjson.dumps(value).decode()
