"""Maps shard numbers from an earlier list of shards to a later one, in a form that is small to save."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence

from flamingo_data.order.slices import REMOVED

#: Sorted runs of shards, each as its first old number, its first new number, and its length. The rest are gone.
Renumbering = Sequence[Sequence[int]]


def renumbering_of(new_numbers: Iterable[int]) -> list[list[int]]:
    """Compress a list that has each old shard's new number, or `REMOVED`."""
    runs: list[list[int]] = []
    for old, new in enumerate(new_numbers):
        first_old, first_new, length = runs[-1] if runs else (0, 0, 0)
        if runs and (first_old + length, first_new + length) == (old, new):
            runs[-1] = [first_old, first_new, length + 1]
        elif new != REMOVED:
            runs.append([old, new, 1])
    return runs


def renumbered(renumbering: Renumbering, shard: int) -> int:
    """The shard's new number, or `REMOVED`."""
    if index := bisect.bisect(renumbering, [shard + 1]):  # type: ignore[type-var]
        old, new, length = renumbering[index - 1]
        if shard < old + length:
            return new + shard - old
    return REMOVED


def followed_by(renumbering: Renumbering, new_numbers: Sequence[int]) -> list[list[int]]:
    """Compose two changes: first `renumbering`, and then `new_numbers`."""
    numbers: list[int] = []
    for old, new, length in renumbering:
        numbers += [REMOVED] * (old - len(numbers))
        numbers += new_numbers[new : new + length]
    return renumbering_of(numbers)
