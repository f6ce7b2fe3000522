"""The best rows for one query, to any depth and within the bounds of a range search."""

import math
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from proxy.catalog.schema import Metric, Storage
from proxy.conditions.filters import all_of, one_of
from proxy.errors import SqlError, State
from proxy.milvus.reads.reader import CollectionReader
from proxy.milvus.reads.scans import count_of, fetch, paced, rows_per_call, scan
from proxy.milvus.requests import Batch, Branch, Nearest, Scan, Source
from proxy.milvus.transport import Fault, MilvusError
from proxy.pgtypes import Bits

MAX_RANKED_ROWS = 1_000_000
_EXHAUSTIVE_INDEXES = ("FLAT", "BRUTE_FORCE", "BIN_FLAT")


class Hit(NamedTuple):
    key: Any
    score: float


async def nearest(reader: CollectionReader, request: Nearest) -> AsyncGenerator[Batch, None]:
    branch, outputs, offset = request.branch, request.source.outputs, request.offset
    depth = None if branch.limit is None else branch.limit + offset
    branch = replace(with_radius(branch), limit=depth)
    if depth is None or depth > min(reader.window, rows_per_call(outputs)):
        hits = await _top(reader, branch)
    else:
        try:
            rows = await reader.search(branch, outputs)
        except MilvusError as error:
            if error.fault is not Fault.TOO_LARGE:
                raise
            hits = await _top(reader, branch)
        else:
            if not await _overlooked_rows(reader, branch, len(rows)):
                async for batch in paced(rows, offset):
                    yield batch
                return
            hits = await _measure(reader, branch)
    keys, scores = [hit.key for hit in hits[offset:]], [hit.score for hit in hits[offset:]]
    async for batch in fetch(reader, outputs, keys, scores):
        yield batch


def _is_approximate(branch: Branch) -> bool:
    """Whether the index may overlook rows. Sparse searches leave out rows that share no term."""
    index = branch.field.index
    dense = branch.field.storage is not Storage.SPARSE_FLOAT_VECTOR
    return dense and index is not None and index.method not in _EXHAUSTIVE_INDEXES


async def _overlooked_rows(reader: CollectionReader, branch: Branch, found: int) -> bool:
    """Whether a search that found so many rows stopped short while more match."""
    if found == branch.limit or not _is_approximate(branch) or has_bounds(branch):
        return False
    return await count_of(reader, branch.filter) > found


async def _top(reader: CollectionReader, branch: Branch) -> list[Hit]:
    """The branch's best rows: as many as its limit, unless there are no more."""
    depth = min(branch.limit or MAX_RANKED_ROWS + 1, MAX_RANKED_ROWS + 1)
    branch = replace(branch, limit=depth)
    hits: list[Hit] = []
    while len(hits) < depth:
        # Leaving out what was seen, rather than going on from a score, loses no ties.
        unseen = one_of(reader.collection.key, [hit.key for hit in hits], negated=True)
        asked = min(reader.window, depth - len(hits))
        step = replace(branch, filter=all_of(branch.filter, unseen), limit=asked)
        request = reader.messages.search(step, ())
        rows = reader.hits(
            await reader.call_in_snapshot("Search", request, request.search_params), ()
        )
        hits += map(Hit, rows.keys, rows.scores)
        if len(rows) < asked:
            break
    _check_size(len(hits))
    if await _overlooked_rows(reader, branch, len(hits)):
        return await _measure(reader, branch)
    if len(hits) > reader.window:  # an approximate index may turn up a better row on a later page
        hits.sort(key=lambda hit: hit.score, reverse=not branch.metric.is_distance)
    return hits


async def _measure(reader: CollectionReader, branch: Branch) -> list[Hit]:
    """Rank without the index, by reading every vector that passes the filter."""
    source = Source(reader.collection, (), (branch.field, reader.collection.key))
    hits: list[Hit] = []
    async for batch in scan(reader, Scan(source, branch.filter, None, 0)):
        if rows := [row for row in zip(*batch.columns, strict=True) if row[0] is not None]:
            vectors, keys = zip(*rows, strict=True)
            hits += map(Hit, keys, _scores(vectors, branch).tolist())
        _check_size(len(hits))
    hits.sort(key=lambda hit: hit.score, reverse=not branch.metric.is_distance)
    return hits[: branch.limit]


def _scores(stored: tuple[Any, ...], branch: Branch) -> Any:
    metric = branch.metric
    if isinstance(branch.query, Bits):
        bits = np.frombuffer(branch.query.data, "u1")
        rows = np.frombuffer(b"".join(each.data for each in stored), "u1").reshape(-1, len(bits))
        differing, either = (np.bitwise_count(e).sum(axis=1) for e in (rows ^ bits, rows | bits))
        return differing / (1 if metric is Metric.HAMMING else either.clip(1))
    if not isinstance(branch.query, bytes):
        raise SqlError(
            State.FEATURE_NOT_SUPPORTED,
            f'the index of column "{branch.field.name}" cannot reach all the rows that this '
            "search asks for",
            hint="Give the column a FLAT index.",
        )
    query = np.frombuffer(branch.query, "<f4")
    element = "<f2" if branch.field.storage is Storage.FLOAT16_VECTOR else "<f4"
    vectors = np.frombuffer(b"".join(stored), element).astype(np.float32).reshape(-1, len(query))
    if metric is Metric.L2:
        return np.square(vectors - query).sum(axis=1)
    if metric is Metric.IP:
        return vectors @ query
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(query)
    return vectors @ query / np.where(lengths, lengths, 1)


def _check_size(rows: int) -> None:
    if rows > MAX_RANKED_ROWS:
        raise SqlError(
            State.PROGRAM_LIMIT_EXCEEDED,
            f"the search would have to rank more than {MAX_RANKED_ROWS} rows",
            hint="Add a LIMIT or a condition, or raise the index's ef or nprobe.",
        )


_NAMES = ("radius", "range_filter")
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, slots=True)
class Ring:
    """near <= distance < far, where a distance is a score turned so that smaller is better."""

    sign: int
    near: float
    far: float

    def too_near(self, score: float) -> bool:
        return self.sign * score < self.near

    def too_far(self, score: float) -> bool:
        return self.sign * score >= self.far


def has_bounds(branch: Branch) -> bool:
    return "radius" in branch.options or "range_filter" in branch.options


def ring_of(branch: Branch) -> Ring:
    sign = 1 if branch.metric.is_distance else -1

    def bound(name: str, default: float) -> float:
        if name not in branch.options:
            return default
        value = min(max(float(branch.options[name]), -_LARGEST), _LARGEST)
        return sign * float(np.float32(value))  # as precise as a score

    ring = Ring(sign, bound("range_filter", -math.inf), bound("radius", math.inf))
    if ring.near >= ring.far:
        raise SqlError(
            State.INVALID_PARAMETER_VALUE,
            f"range_filter must be {'less' if sign > 0 else 'greater'} than radius "
            f"for the metric {branch.metric}",
            hint="radius bounds the worst score, and range_filter the best.",
        )
    return ring


def with_radius(branch: Branch) -> Branch:
    """Check the bounds, and complete them: a server ignores or refuses a lone range_filter."""
    if not has_bounds(branch):
        return branch
    return replace(branch, options={"radius": ring_of(branch).sign * _LARGEST, **branch.options})
