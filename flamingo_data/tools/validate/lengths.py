"""How long a source's samples are before `max_tokens` cuts them. Plain data, so that reporting it needs no torch."""

from __future__ import annotations

import bisect
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

_PERCENTILES = (50, 90, 95, 99)


@dataclass
class Lengths:
    max_tokens: int
    #: Whether what is too long goes on in further examples.
    splits: bool
    #: Samples by their tokens, with those of their media.
    counts: Counter[int] = field(default_factory=Counter)

    def percentiles(self) -> dict[str, int]:
        """By nearest rank: `p90` is the least length that 90% of the samples fit in."""
        lengths = sorted(self.counts)
        ranks = list(accumulate(self.counts[length] for length in lengths))
        found = {f"p{each}": lengths[bisect.bisect_left(ranks, each * ranks[-1] / 100)] for each in _PERCENTILES}
        return {**found, "max": lengths[-1]}

    @property
    def samples_cut(self) -> float:
        cut = sum(count for length, count in self.counts.items() if length > self.max_tokens)
        return cut / sum(self.counts.values())

    @property
    def tokens_beyond(self) -> float:
        beyond = sum(max(0, length - self.max_tokens) * count for length, count in self.counts.items())
        return beyond / max(1, sum(length * count for length, count in self.counts.items()))

    def as_json(self) -> dict[str, Any]:
        shares = {"samples_cut": self.samples_cut, "tokens_beyond": self.tokens_beyond}
        return {**self.percentiles(), "max_tokens": self.max_tokens, **shares}
