"""The scores of one query against the rows that pass its filter, as a server defines them.

Every row is scored, so a search is exact. A score depends on nothing but its row, the query and,
for BM25, sums of whole numbers over all live rows. It is the same however the rows are spread over
segments.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import faiss
import numpy as np

from proxy.engine.calls import heartbeat
from proxy.engine.segments import Segment, Snapshot, matrix_of

Scored = Iterator[tuple[np.ndarray, np.ndarray]]  # for each segment: rows, and their scores

DISTANCES = ("L2", "HAMMING", "JACCARD")  # of these metrics, less is better
K1, B = 1.2, 0.75


def dense(
    snapshot: Snapshot, name: str, metric: str, query: np.ndarray, chosen: Sequence[np.ndarray]
) -> Scored:
    query = query.copy()  # faiss wants it aligned
    for part, rows in zip(snapshot.parts, chosen, strict=True):
        heartbeat()
        segment = part.segment
        matrix = segment.derived(("matrix", name), partial(matrix_of, segment.rows[name]))
        if metric in ("HAMMING", "JACCARD"):
            yield rows, _bit_distances(matrix[rows].astype("u1"), query.astype("u1"), metric)
            continue
        scores = _measure(matrix, rows, query, distance=metric == "L2")
        if metric == "COSINE":
            squares = segment.derived(("squares", name), partial(_squared_lengths, matrix))
            with np.errstate(all="ignore"):  # squares may overflow, or vanish
                cosines = scores / np.sqrt(squares[rows] * _squared_lengths(query[None]))
            scores = np.where(scores, np.clip(cosines, -1, 1), 0)
        yield rows, scores


def _measure(
    matrix: np.ndarray, rows: np.ndarray, query: np.ndarray, *, distance: bool
) -> np.ndarray:
    """Squared distances or inner products. Rows are not gathered first, and the GIL is free."""
    scores, rows = np.empty(len(rows), np.float32), np.ascontiguousarray(rows, np.int64)
    kernel = faiss.fvec_L2sqr_by_idx if distance else faiss.fvec_inner_products_by_idx
    if len(rows):
        kernel(*map(faiss.swig_ptr, (scores, query, matrix, rows)), len(query), 1, len(rows))
    return scores


def _squared_lengths(matrix: np.ndarray) -> np.ndarray:
    squares = np.empty(len(matrix), np.float32)
    faiss.fvec_norms_L2sqr(faiss.swig_ptr(squares), faiss.swig_ptr(matrix), *matrix.shape[::-1])
    return squares.astype(np.float64)


def _bit_distances(vectors: np.ndarray, query: np.ndarray, metric: str) -> np.ndarray:
    if metric == "HAMMING":
        differing: np.ndarray = np.bitwise_count(vectors ^ query).sum(axis=1)
        return differing
    both, either = (np.bitwise_count(e).sum(axis=1) for e in (vectors & query, vectors | query))
    distances: np.ndarray = 1 - both / either.clip(1)  # two empty sets are at distance 1
    return distances


def inner_products(
    snapshot: Snapshot, name: str, query: Mapping[int, float], chosen: Sequence[np.ndarray]
) -> Scored:
    for part, rows in zip(snapshot.parts, chosen, strict=True):
        heartbeat()
        found = part.segment.postings(snapshot.schema, name).find(list(query))
        owners, weights, factors = _joined(found, np.array(list(query.values())))
        yield _summed(part.segment, rows, owners, weights * factors)


def bm25(
    snapshot: Snapshot,
    name: str,
    query: Mapping[int, float],
    chosen: Sequence[np.ndarray],
    k1: float,
    b: float,
) -> Scored:
    postings = [part.segment.postings(snapshot.schema, name) for part in snapshot.parts]
    found = [each.find(list(query)) for each in postings]
    having, tokens = np.zeros(len(query)), 0.0
    for (_, live, size), index, terms in zip(snapshot.parts, postings, found, strict=True):
        is_whole = size == len(live)
        having += np.array([len(rows) if is_whole else live[rows].sum() for rows, _ in terms])
        tokens += index.lengths.sum() if is_whole else index.lengths[live].sum()
    total = snapshot.size
    rarity = np.log1p((total - having + 0.5) / (having + 0.5)) * list(query.values()) * (k1 + 1)
    per_token = k1 * b * total / max(tokens, 1)
    for part, index, terms, rows in zip(snapshot.parts, postings, found, chosen, strict=True):
        heartbeat()
        owners, counts, weights = _joined(terms, rarity)
        saturation = (index.lengths * per_token + k1 * (1 - b))[owners]
        yield _summed(part.segment, rows, owners, weights * (counts / (counts + saturation)))


def _joined(
    found: list[tuple[np.ndarray, np.ndarray]], factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All the terms' rows and weights, each beside its term's factor."""
    owners = np.concatenate([np.zeros(0, np.intp), *(rows for rows, _ in found)])
    weights = np.concatenate([np.zeros(0), *(each for _, each in found)])
    return owners, weights, np.repeat(factors, [len(rows) for rows, _ in found])


def _summed(
    segment: Segment, rows: np.ndarray, owners: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that share a term with the query, and the sum of the shares of each."""
    scores = np.bincount(owners, shares, len(segment.keys))[rows]
    found = scores.nonzero()[0]
    return rows[found], scores[found]
