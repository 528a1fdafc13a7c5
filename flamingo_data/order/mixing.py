"""Alternates between sources on a fixed integer schedule that follows their weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction


class Schedule:
    def __init__(self, weights: Sequence[float], lane: int, lanes: int) -> None:
        fractions = [Fraction(repr(weight)) for weight in weights]
        scale = math.lcm(*(fraction.denominator for fraction in fractions))
        shares = [int(fraction * scale) for fraction in fractions]
        self._shares = [share // math.gcd(*shares) for share in shares]
        # Lanes start evenly spread over the period, so that a rare source does not come in bursts.
        self._offset = lane * sum(self._shares) // lanes

    def source_at(self, turn: int) -> int:
        """Each source takes its share of turns, evenly spaced, from those that the sources before it have left."""
        turn, rest = turn + self._offset, sum(self._shares)
        for source, share in enumerate(self._shares[:-1]):
            before = turn * share // rest
            if (turn + 1) * share // rest > before:
                return source
            turn, rest = turn - before, rest - share
        return len(self._shares) - 1
