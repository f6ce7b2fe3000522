"""A distance as a value, with pgvector's meaning."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from proxy.catalog.schema import Field, Metric
from proxy.errors import SqlError, State
from proxy.milvus.requests import QueryValue
from proxy.pgtypes import HALFVEC, SPARSEVEC, Bits, Sparse, Style

_FROM_SCORE: dict[Metric, Callable[[float], float]] = {
    Metric.L2: lambda score: max(score, 0.0) ** 0.5,
    Metric.COSINE: lambda score: 1 - min(max(score, -1.0), 1.0),
    Metric.IP: lambda score: -score,
    Metric.HAMMING: float,
    Metric.JACCARD: float,
}


def distances_from_scores(metric: Metric, scores: Sequence[float]) -> list[float]:
    return list(map(_FROM_SCORE[metric], scores))


def distances_from_vectors(
    field: Field, metric: Metric, query: QueryValue, stored: Sequence[Any]
) -> list[float | None]:
    score = _scorer(field, metric, query)
    distance = _FROM_SCORE[metric]
    with np.errstate(invalid="ignore"):  # the cosine of a zero vector is NaN
        return [None if each is None else distance(score(each)) for each in stored]


def _scorer(field: Field, metric: Metric, query: QueryValue) -> Callable[[Any], float]:
    match query:
        case bytes():
            wanted = np.frombuffer(query, "<f4").astype(float)
            form = "<f2" if field.type is HALFVEC else "<f4"
            return lambda row: _dense(metric, wanted, np.frombuffer(row, form).astype(float))
        case Bits():
            return lambda row: _bits(metric, int.from_bytes(query.data), int.from_bytes(row.data))
        case Sparse():
            weights = dict(zip(query.indices, query.values, strict=True))
            return lambda row: _sparse(weights, row)
    raise SqlError(
        State.FEATURE_NOT_SUPPORTED,
        f'the distance of "{field.name}" from a text is known only when sorting by it',
        hint="Give the same expression in ORDER BY.",
    )


def _dense(metric: Metric, left: Any, right: Any) -> float:
    if metric is Metric.L2:
        return float(np.square(left - right).sum())
    scale = np.sqrt((left @ left) * (right @ right)) if metric is Metric.COSINE else 1
    return float(left @ right / scale)


def _bits(metric: Metric, left: int, right: int) -> float:
    if metric is Metric.HAMMING:
        return (left ^ right).bit_count()
    return 1 - (left & right).bit_count() / max((left | right).bit_count(), 1)


def _sparse(weights: dict[int, float], stored: Sparse | str) -> float:
    row: Sparse = SPARSEVEC.input(stored, Style()) if isinstance(stored, str) else stored
    pairs = zip(row.indices, row.values, strict=True)
    return sum((weights.get(index, 0.0) * value for index, value in pairs), 0.0)
