"""A read as EXPLAIN shows it: what Milvus is sent, in the words of the request."""

from typing import Any

import numpy as np

from proxy.catalog.capabilities import Capabilities
from proxy.catalog.schema import Field
from proxy.conditions.filters import NEVER, Filter, doubted, sure
from proxy.milvus.reads.hybrid import check_hybrid
from proxy.milvus.requests import Branch, Count, Hybrid, Nearest, QueryValue, Read, Scan
from proxy.milvus.rerankers import FunctionReranker
from proxy.milvus.translate.expressions import render
from proxy.pgtypes import Bits, Sparse

Node = dict[str, Any]  # as in PostgreSQL's FORMAT JSON; what is None or empty is left out

_KINDS = {Hybrid: "Hybrid Search", Nearest: "Search", Scan: "Query", Count: "Count"}
_SHOWN = 4  # of a vector's values


def outline(request: Read, capabilities: Capabilities, window: int) -> Node:
    source = request.source
    key = source.collection.key
    node: Node = {
        "Node Type": _KINDS[type(request)],
        "Relation Name": source.collection.name,
        "Partitions": list(source.partitions),
        "Output": [] if isinstance(request, Count) else [each.name for each in source.outputs],
    }
    match request:
        case Hybrid():
            check_hybrid(request, capabilities, window)
            node |= _hybrid(request, capabilities)
        case Nearest():
            node |= _search(request.branch, capabilities, key)
            node["Offset"] = request.offset or None
        case Scan():
            node |= _filter(request.filter, capabilities, key)
            node |= {"Limit": request.limit, "Offset": request.offset or None}
        case Count():
            node |= _filter(request.filter, capabilities, key)
    return node


def _hybrid(request: Hybrid, capabilities: Capabilities) -> Node:
    reranker, grouping, key = request.reranker, request.grouping, request.source.collection.key
    parameters = reranker.parameters()
    if isinstance(reranker, FunctionReranker):
        parameters = {"field": reranker.field.name, **parameters}
    node: Node = {"Reranker": reranker.name, "Reranker Options": parameters}
    if grouping:
        node |= {
            "Group By": grouping.field.name,
            "Group Size": grouping.size,
            "Strict Group Size": grouping.strict,
        }
    unit = "Group " * bool(grouping)
    return node | {
        f"{unit}Limit": request.limit,
        f"{unit}Offset": request.offset or None,
        "Round Decimal": request.round_decimal if request.round_decimal >= 0 else None,
        "Beside It": "each branch alone, to explain the scores" if request.explained else None,
        "Plans": [
            {"Node Type": f"Branch {number}", **_search(each, capabilities, key)}
            for number, each in enumerate(request.branches, 1)
        ],
    }


def _search(branch: Branch, capabilities: Capabilities, key: Field) -> Node:
    index = branch.field.index
    return {
        "Column": branch.field.name,
        "Metric": str(branch.metric),
        "Index": index and index.method,
        "Query": _abbreviated(branch.query),
        **_filter(branch.filter, capabilities, key),
        "Time Zone": branch.timezone,
        "Options": dict(branch.options),
        "Limit": branch.limit,
    }


def _filter(rows: Filter, capabilities: Capabilities, key: Field) -> Node:
    certain, uncertain = sure(rows), doubted(rows, capabilities)
    expression = render(certain, capabilities, key)
    node = {"Filter": expression.text, "Template Values": expression.values}
    if uncertain is not NEVER:
        passed = f"{key.name} in {{rechecked}}"
        node["Filter"] = passed if certain is NEVER else f"({expression.text}) or {passed}"
        expression = render(uncertain, capabilities, key)
        node |= {"Rows in Doubt": expression.text or "all", "Doubt Values": expression.values}
    return node


def _abbreviated(query: QueryValue) -> str:
    match query:
        case bytes():
            values = np.frombuffer(query, "<f4")
            return f"[{_listed([f'{each:.4g}' for each in values[:_SHOWN]], len(values))}]"
        case Sparse():
            pairs = zip(query.indices[:_SHOWN], query.values, strict=False)
            entries = [f"{index}: {value:.4g}" for index, value in pairs]
            return f"{{{_listed(entries, len(query.indices))}}}"
        case Bits():
            return f"B'{_listed([f'{each:08b}' for each in query.data[:_SHOWN]], len(query.data))}'"
    return "'" + query.replace("'", "''") + "'"


def _listed(first: list[str], count: int) -> str:
    return ", ".join(first + [f"... {count - len(first)} more"] * (count > len(first)))
