"""The ring of scores that a search's `radius` and `range_filter` allow."""

import math
from dataclasses import dataclass, replace

import numpy as np

from proxy.errors import SqlError, State
from proxy.model.requests import Branch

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
