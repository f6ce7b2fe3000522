"""A hybrid search: always one HybridSearch call, and Milvus does the fusing."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

import numpy as np

from proxy.catalog.capabilities import Capabilities
from proxy.catalog.schema import Storage
from proxy.conditions.filters import all_of, one_of
from proxy.errors import SqlError, State
from proxy.milvus.reads.breakdown import Breakdown
from proxy.milvus.reads.ranking import MAX_RANKED_ROWS, with_radius
from proxy.milvus.reads.reader import CollectionReader, Rows
from proxy.milvus.reads.scans import paced
from proxy.milvus.requests import (
    Batch,
    Branch,
    Candidates,
    Decay,
    Explanation,
    Grouping,
    Hybrid,
    reading,
)
from proxy.milvus.translate.messages import add_grouping
from proxy.milvus.translate.rerankers import check_reranker

MAX_BRANCHES = 1024
_UNGROUPABLE = (Storage.FLOAT, Storage.DOUBLE, Storage.ARRAY, Storage.JSON, Storage.UNKNOWN)


async def hybrid(reader: CollectionReader, request: Hybrid) -> AsyncGenerator[Batch, None]:
    check_hybrid(request, reader.capabilities, reader.window)
    branches = tuple(map(with_radius, request.branches))
    if branches != request.branches:
        request = replace(request, branches=branches)
    if request.explained:
        async for batch in _explained(reader, request):
            yield batch
    else:
        async for batch in paced(_rounded(await _fuse(reader, request), request.round_decimal)):
            yield batch


async def _fuse(reader: CollectionReader, request: Hybrid) -> Rows:
    message = reader.messages.hybrid(request)
    return reader.hits(await reader.call("HybridSearch", message), request.source.outputs)


def _rounded(rows: Rows, decimals: int) -> Rows:
    if decimals >= 0:  # not every release does, and rounding twice does no harm
        rounded = [round(score, decimals) for score in rows.scores]
        rows.scores = np.array(rounded, np.float32).tolist()
    return rows


async def _explained(reader: CollectionReader, request: Hybrid) -> AsyncGenerator[Batch, None]:
    """The fusion and, beside it, each branch alone, exactly as it is sent to be fused."""
    decayed = [request.reranker.field] if isinstance(request.reranker, Decay) else []
    source = reading(request.source, *decayed)
    fusing = asyncio.create_task(_fuse(reader, replace(request, source=source, round_decimal=-1)))
    alone = [asyncio.create_task(_alone(reader, e, request.grouping)) for e in request.branches]
    try:
        await asyncio.gather(fusing, *alone)
    finally:
        for task in (fusing, *alone):
            task.cancel()
    rows, candidates = fusing.result(), [each.result() for each in alone]

    async def probe(number: int, keys: list[Any]) -> Candidates:
        branch, among = request.branches[number], one_of(reader.collection.key, keys)
        narrow = replace(branch, filter=all_of(branch.filter, among), limit=len(keys))
        return await _alone(reader, narrow, None)

    values = rows.columns[source.outputs.index(decayed[0])][:] if decayed else [None] * len(rows)
    parts = await Breakdown(request, candidates).of(_scored(rows), values, probe)
    rows.columns, start = rows.columns[: len(request.source.outputs)], 0
    if not parts:
        yield Batch(0, [() for _ in rows.columns], (), Explanation(candidates, ()))
    async for batch in paced(_rounded(rows, request.round_decimal)):
        yield replace(batch, explanation=Explanation(candidates, parts[start : start + batch.size]))
        start += batch.size


async def _alone(reader: CollectionReader, branch: Branch, grouping: Grouping | None) -> Candidates:
    if not grouping:
        return _scored(await reader.search(branch))
    message = reader.messages.search(branch, ())
    add_grouping(message.search_params, grouping)
    found = _scored(reader.hits(await reader.call("Search", message), ()))
    # Alone, the rows come group by group. They are fused in the order of their scores.
    sign = 1 if branch.metric.is_distance else -1
    return dict(sorted(found.items(), key=lambda hit: (sign * hit[1], hit[0])))


def _scored(rows: Rows) -> Candidates:
    return dict(zip(rows.keys, rows.scores, strict=True))


def check_hybrid(request: Hybrid, capabilities: Capabilities, window: int) -> None:
    branches = request.branches
    deepest = max(request.limit + request.offset, *(each.limit or 0 for each in branches))
    if deepest > window:
        raise SqlError(
            State.PROGRAM_LIMIT_EXCEEDED,
            f"a hybrid search cannot reach row {deepest}: Milvus's window is {window} rows",
            hint="Keep each branch's LIMIT, and the outer LIMIT plus OFFSET, within the window.",
        )
    if len(branches) > MAX_BRANCHES:
        raise SqlError(
            State.PROGRAM_LIMIT_EXCEEDED, f"a hybrid search has at most {MAX_BRANCHES} branches"
        )
    check_reranker(request, capabilities)
    if request.grouping:
        _check_grouping(request.grouping, deepest)


def _check_grouping(grouping: Grouping, groups: int) -> None:
    field = grouping.field
    if not field.dynamic and (field.storage in _UNGROUPABLE or field.storage.is_vector):
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            f'Milvus cannot group by column "{field.name}" ({field.type.label})',
            hint="Group by a text, integer or boolean column.",
        )
    if groups * (grouping.size or 1) > MAX_RANKED_ROWS:
        raise SqlError(
            State.PROGRAM_LIMIT_EXCEEDED,
            f"a grouped search cannot ask for more than {MAX_RANKED_ROWS} rows",
            hint="Lower group_size, group_limit or the branches' LIMIT.",
        )
