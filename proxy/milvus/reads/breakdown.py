"""Accounts for fused scores with what each branch finds by itself, by the formulas of Milvus.

Milvus does not say what it fused, so each account is checked against the fused score. Tied
candidates may have been fused in another order, or others of them cut off by the branch's limit.
Such a row gets the one order that gives its score. Any other disagreement is an error.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from itertools import product
from typing import Any

from proxy.catalog.schema import Metric
from proxy.errors import SqlError, State
from proxy.milvus.requests import Candidates, Decay, Hybrid, Part, Rrf, Weighted
from proxy.pgtypes.intervals import microseconds

Probe = Callable[[int, list[Any]], Awaitable[Candidates]]  # a branch's scores for these keys

_MAX_TRIALS = 200_000
_STEPS_PER_TURN = 2000  # of the event loop

Place = tuple[int, float] | None  # a row's rank and score in a branch, if it is a candidate


class _Ranking:
    """The candidates of one branch."""

    def __init__(self, candidates: Candidates, limit: int | None, *, grouped: bool) -> None:
        self.places: dict[Any, Place] = {}
        self.ties: dict[float, list[int]] = defaultdict(list)
        for rank, (key, score) in enumerate(candidates.items(), 1):
            self.places[key] = rank, score
            self.ties[score].append(rank)
        self.scores = dict(candidates)
        self.taken: set[int | None] = set()
        self._last = [*candidates.values()][-1] if len(candidates) == limit else None
        self._grouped = grouped

    def may_be_cut(self, score: float) -> bool:
        """Whether a tied row could have taken the place of one with this score."""
        return self._grouped or score == self._last

    def choices(self, key: Any, *, ranks_matter: bool) -> list[Place]:
        if (score := self.scores.get(key)) is None:
            return [None]
        own = self.places.get(key)
        if own is None and not self.may_be_cut(score):
            return [None]
        free: list[Place] = [(r, score) for r in self.ties.get(score, ()) if r not in self.taken]
        if not ranks_matter:
            free = [own] if own in free else free[:1]
        return [*free, None] if self.may_be_cut(score) else free


class Breakdown:
    def __init__(self, request: Hybrid, candidates: Sequence[Candidates]) -> None:
        self._request = request
        self._rankings = [
            _Ranking(found, branch.limit, grouped=bool(request.grouping))
            for found, branch in zip(candidates, request.branches, strict=True)
        ]
        self._steps = self._trials = 0

    async def of(
        self, fused: Candidates, values: Sequence[Any], probe: Probe
    ) -> list[tuple[Part, ...]]:
        """`values` has each row's value in the column that a decay reads."""
        value_of = dict(zip(fused, values, strict=True))
        accounts: dict[Any, tuple[Part, ...]] = {}
        for key, score in fused.items():
            parts = await self._parts(self._places(key), value_of[key])
            if adds_up(self._request, parts, score):
                accounts[key] = self._take(parts)
        doubtful = [key for key in fused if key not in accounts]
        for number, ranking in enumerate(self._rankings):
            if unseen := [key for key in doubtful if key not in ranking.scores]:
                ranking.scores |= await probe(number, unseen)
        for key in doubtful:
            accounts[key] = self._take(await self._reconcile(key, fused[key], value_of[key]))
        await self._check_no_intruder(fused)
        return [accounts[key] for key in fused]

    def _places(self, key: Any) -> list[Place]:
        return [each.places.get(key) for each in self._rankings]

    async def _parts(self, places: Sequence[Place], value: Any) -> tuple[Part, ...]:
        self._steps += len(places)
        if self._steps > _STEPS_PER_TURN:
            self._steps = 0
            await asyncio.sleep(0)
        return parts_of(self._request, places, value)

    def _take(self, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        for ranking, part in zip(self._rankings, parts, strict=True):
            ranking.taken.add(part.rank)
        return parts

    async def _reconcile(self, key: Any, score: float, value: Any) -> tuple[Part, ...]:
        by_rank = isinstance(self._request.reranker, Rrf)
        choices = [each.choices(key, ranks_matter=by_rank) for each in self._rankings]
        self._trials += math.prod(map(len, choices))
        if self._trials > _MAX_TRIALS:
            raise _tied(key)
        trials = (await self._parts(places, value) for places in product(*choices))
        fitting = [parts async for parts in trials if adds_up(self._request, parts, score)]
        if len(fitting) != 1:
            raise _tied(key) if fitting else _changed(key)
        return fitting[0]

    async def _check_no_intruder(self, fused: Candidates) -> None:
        """A weighted score vouches for no rank, which a row that was not fused would shift."""
        request = self._request
        if not isinstance(request.reranker, Weighted) or request.grouping or not fused:
            return
        least, skipped = min(fused.values()), 0
        for key in {key for each in self._rankings for key in each.places} - fused.keys():
            places = self._places(key)
            pairs = zip(self._rankings, places, strict=True)
            if any(place and ranking.may_be_cut(place[1]) for ranking, place in pairs):
                continue
            parts = await self._parts(places, None)
            skipped += sum(each.share for each in parts) > least + 1e-5 * (1 + abs(least))
            if skipped > request.offset:
                raise _changed(key)


def _tied(key: Any) -> SqlError:
    return SqlError(
        State.FEATURE_NOT_SUPPORTED,
        f"cannot tell which branch gave what to the row with key {key}",
        detail="It ties with other candidates, and its fused score does not settle their order.",
        hint="Use the weighted reranker, for which the order of ties does not matter.",
    )


def _changed(key: Any) -> SqlError:
    return SqlError(
        State.SERIALIZATION_FAILURE,
        f"the branches, searched alone, disagree with the fusion about the row with key {key}",
        detail="The table changed meanwhile, or an approximate index gave other candidates.",
        hint="Try again. If it persists, raise the branch's ef or nprobe.",
    )


_NORMALISED: dict[Metric, Callable[[float], float]] = {
    Metric.COSINE: lambda score: (1 + score) / 2,
    Metric.IP: lambda score: 0.5 + math.atan(score) / math.pi,
    Metric.BM25: lambda score: 2 * math.atan(score) / math.pi,
}
# Of the distance in scales, and the factor that is left at one scale.
_CURVES: dict[str, Callable[[float, float], float]] = {
    "gauss": lambda distance, decay: decay ** (distance * distance),
    "exp": lambda distance, decay: decay**distance,
    "linear": lambda distance, decay: max(0.0, 1 - (1 - decay) * distance),
}


def parts_of(request: Hybrid, places: Sequence[Place], value: Any) -> tuple[Part, ...]:
    """`value` is the row's, in the column that a decay reads."""
    pairs = zip(places, _shares(request, places, value), strict=True)
    return tuple(Part(*place, share) if place else Part(None, None, 0.0) for place, share in pairs)


def adds_up(request: Hybrid, parts: Sequence[Part], score: float) -> bool:
    """As far as Milvus's float32 arithmetic can tell. A model's score has no parts to add."""
    if not isinstance(request.reranker, Rrf | Weighted | Decay):
        return any(each.rank for each in parts)
    shares = [each.share for each in parts]
    size = sum(map(abs, shares))
    if isinstance(request.reranker, Rrf):  # neighbouring ranks must stay apart
        return abs(sum(shares) - score) <= size * 1.2e-7 * (1 + len(shares))
    found = any(each.rank for each in parts)
    return found and abs(sum(shares) - score) <= 1e-6 + size * 2e-6


def _shares(request: Hybrid, places: Sequence[Place], value: Any) -> list[float]:
    reranker = request.reranker
    if isinstance(reranker, Rrf):
        return [1 / (reranker.k + place[0]) if place else 0.0 for place in places]
    shares = [0.0] * len(places)
    if not isinstance(reranker, Weighted | Decay):
        return shares
    merits = {
        number: _merit(request.branches[number].metric, place[1], normalised=reranker.norm_score)
        for number, place in enumerate(places)
        if place
    }
    for number, merit in merits.items():
        if isinstance(reranker, Weighted):
            shares[number] = merit * reranker.weights[number]
        elif reranker.score_mode != "max" or number == max(merits, key=merits.__getitem__):
            among = len(merits) if reranker.score_mode == "avg" else 1
            shares[number] = merit * _factor(reranker, value) / among
    return shares


def _merit(metric: Metric, score: float, *, normalised: bool) -> float:
    if metric.is_distance:  # turned round even without norm_score
        return 1 - 2 * math.atan(score) / math.pi
    return _NORMALISED[metric](score) if normalised else score


def _factor(decay: Decay, value: float | datetime | None) -> float:
    if value is None:
        return 0.0
    number = microseconds(value) if isinstance(value, datetime) else value
    distance = max(0.0, abs(number - decay.origin) - decay.offset)
    return _CURVES[decay.function](distance / decay.scale, decay.decay)
