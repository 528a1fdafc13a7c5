"""Which source gives the next example. All of it is in integers, so that it can be saved and never drifts."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Union

import numpy as np

#: A number, or numbers by step.
Weight = Union[float, Mapping[int, float]]

_WHOLE = 720_720_000  # Halves, thirds and so on up to sixteenths, and thousandths, come out even.
_TURNS_AT_A_TIME = 512


def shares_of(weights: Sequence[float]) -> list[int]:
    """Weights as integers with a fixed total, so that 3:1 and 0.75:0.25 give the same."""
    total = sum(weights)
    return [max(1, round(weight / total * _WHOLE)) if weight else 0 for weight in weights]


def weight_at(weight: Weight, step: int) -> float:
    """The weight at `step`. A schedule is interpolated linearly, and is constant beyond its ends."""
    if not isinstance(weight, Mapping):
        return weight
    steps = sorted(weight)
    after = bisect.bisect(steps, step)
    start, end = steps[max(after - 1, 0)], steps[min(after, len(steps) - 1)]
    return weight[start] + (weight[end] - weight[start]) * (step - start) / (end - start or 1)


def turning_points(weights: Sequence[Weight]) -> list[int]:
    """Step 0 and every step at which a schedule has a point."""
    return sorted({0, *(step for weight in weights if isinstance(weight, Mapping) for step in weight)})


def peak_shares(weights: Sequence[Weight]) -> list[float]:
    """The largest part of the mixture that each source ever has."""
    by_step = (shares_of([weight_at(weight, step) for weight in weights]) for step in turning_points(weights))
    return [max(shares) / _WHOLE for shares in zip(*by_step)]


def mean_shares(weights: Sequence[Weight], steps: int) -> list[float]:
    """Each source's part of the mixture over a run's first steps."""
    points = min(steps, 1000)
    taken = [[weight_at(weight, (2 * n + 1) * steps // (2 * points)) for weight in weights] for n in range(points)]
    return [sum(now[source] / sum(now) for now in taken) / points for source in range(len(weights))]


class Schedule:
    """Alternates between sources in a fixed period that follows their weights."""

    def __init__(self, weights: Sequence[float], lane: int, lanes: int) -> None:
        fractions = [Fraction(repr(weight)) for weight in weights]
        scale = math.lcm(*(fraction.denominator for fraction in fractions))
        shares = [int(fraction * scale) for fraction in fractions]
        self._shares = [share // math.gcd(*shares) for share in shares]
        # Lanes start evenly spread over the period, so that a rare source does not come in bursts.
        self._offset = lane * sum(self._shares) // lanes
        self._first, self._sources = 0, list[int]()

    def source_at(self, turn: int) -> int:
        if not 0 <= turn - self._first < len(self._sources):
            self._first, self._sources = turn, self._sources_from(turn + self._offset)
        return self._sources[turn - self._first]

    def _sources_from(self, first: int) -> list[int]:
        """Each source takes its share of turns, evenly spaced, from those that the sources before it have left.

        Many turns are worked out together, since each alone would take a step for every source.
        """
        sources, left, rest = [0] * _TURNS_AT_A_TIME, [*range(_TURNS_AT_A_TIME)], sum(self._shares)
        for source, share in enumerate(self._shares):
            if not left:
                break
            before = first * share // rest
            for taken in range((first + len(left)) * share // rest, before, -1):
                sources[left.pop((taken * rest - 1) // share - first)] = source
            first, rest = first - before, rest - share
        return sources


class Credits:
    """Chooses the source that is furthest behind its share, for weights that change or examples that differ in cost."""

    def __init__(self, weights: Sequence[Weight], owed: Sequence[int]) -> None:
        self._points = tuple(tuple(each.items()) if isinstance(each, Mapping) else ((0, each),) for each in weights)
        self._owed = np.array(owed, np.int64)
        self._step, self._last_turning_point = -1, turning_points(weights)[-1]

    @property
    def owed(self) -> list[int]:
        return list(self._owed.tolist())

    @staticmethod
    def staggered(sources: int, lane: int, lanes: int) -> list[int]:
        """A lane's starting credits. They differ by lane, so that a rare source does not come on all lanes at once."""
        return [(lane + source) % lanes * _WHOLE // lanes for source in range(sources)]

    def source_at(self, step: int) -> int:
        if (step := min(step, self._last_turning_point)) != self._step:
            self._step, self._shares = step, np.array(_shares_at(self._points, step))
            self._in_use, self._total = np.flatnonzero(self._shares), int(self._shares.sum())
        return int(self._in_use[self._owed[self._in_use].argmax()])

    def charge(self, source: int, cost: int) -> None:
        self._owed += cost * self._shares
        self._owed[source] -= cost * self._total


@lru_cache(maxsize=8)  # All of a rank's lanes ask for the same steps.
def _shares_at(points: tuple[tuple[tuple[int, float], ...], ...], step: int) -> list[int]:
    return shares_of([weight_at(dict(each), step) for each in points])
