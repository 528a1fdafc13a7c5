"""Grids that know the number of samples in each block, and which of those an epoch takes how often."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from flamingo_data.order.portions import Portion
from flamingo_data.order.slices import REMOVED, Grid, ShardSlice

# Products of two such numbers fit 64 bits.
_LARGEST_DENOMINATOR = 10**9


class CountedBlock(NamedTuple):
    part: ShardSlice
    #: Those that the epoch takes.
    samples: int


@dataclass(frozen=True)
class CountedGrid(Grid):
    """An epoch takes each of its samples once."""

    #: For each shard, the samples of each of its blocks.
    counts: Sequence[Sequence[int]]
    slots: int
    window_samples: int
    window_bytes: int
    #: If not, each shard is read from its head, as one block.
    is_cut: bool

    @property
    def shards(self) -> int:  # type: ignore[override]
        return len(self.counts)

    @property
    def samples(self) -> int:
        """The most that an epoch has."""
        return sum(map(sum, self.counts))

    @property
    def passes(self) -> float:
        """How often an epoch goes over its samples."""
        return 1

    @cached_property
    def _blocks(self) -> list[tuple[int, int]]:
        return [(shard, part) for shard, counts in enumerate(self.counts) for part in range(len(counts))]

    def __len__(self) -> int:
        return len(self._blocks)

    def slice_at(self, key: str, pass_number: int, place: int) -> ShardSlice:
        shard, part = self._blocks[place]
        parts = len(self.counts[shard]) * self.is_cut
        window = self.window_samples, self.window_bytes
        return ShardSlice(shard, self.slots, *window, part, parts, pass_number=pass_number)

    def over(self, shards: Sequence[int]) -> CountedGrid:
        return replace(self, counts=[self.counts[shard] for shard in shards])

    def blocks_of(self, pass_number: int, seed: int, epoch: int) -> Iterator[CountedBlock]:
        """Those of one of an epoch's passes, in the order of the data."""
        for place, (shard, part) in enumerate(self._blocks):
            yield CountedBlock(self.slice_at("", pass_number, place), self.counts[shard][part])

    def following(self, before: CountedGrid, new_numbers: Sequence[int]) -> CountedGrid:
        """This grid, to go on from another whose shards have these numbers in it."""
        return self


@dataclass(frozen=True)
class RepeatedGrid(CountedGrid):
    """An epoch makes `repeat` passes. If that has a fraction, the last takes only a `Portion` of each block."""

    repeat: float
    #: The number of each shard's first sample. If empty, the shards are numbered through in their order.
    first_numbers: Sequence[int] = ()

    @property
    def passes(self) -> float:
        return self.repeat

    @cached_property
    def samples(self) -> int:
        runs: dict[int, int] = {}  # Of consecutive numbers, from where each ends to its length.
        for first, size in sorted(zip(self._first_numbers, self._sizes)):
            runs[first + size] = runs.pop(first, 0) + size
        return sum(int(self.repeat) * size + math.ceil(self._fraction * size) for size in runs.values())

    @cached_property
    def _fraction(self) -> Fraction:
        return Fraction(self.repeat).limit_denominator(_LARGEST_DENOMINATOR) - int(self.repeat)

    @cached_property
    def _sizes(self) -> list[int]:
        return [*map(sum, self.counts)]

    @cached_property
    def _first_numbers(self) -> Sequence[int]:
        return self.first_numbers or [*accumulate(self._sizes[:-1], initial=0)]

    def blocks_of(self, pass_number: int, seed: int, epoch: int) -> Iterator[CountedBlock]:
        blocks = super().blocks_of(pass_number, seed, epoch)
        if pass_number < int(self.repeat):
            yield from blocks
            return
        start, fraction = 0, self._fraction.as_integer_ratio()
        for part, samples in blocks:
            start = start if part.part else 0
            portion = Portion(*fraction, seed, epoch, self._sizes[part.shard], self._first_numbers[part.shard], start)
            yield CountedBlock(part._replace(portion=portion), portion.size(samples))
            start += samples

    def following(self, before: CountedGrid, new_numbers: Sequence[int]) -> CountedGrid:
        """Samples keep their numbers, and so their turns. Those of new shards get the next ones."""
        if not (isinstance(before, RepeatedGrid) and self._fraction):
            return self
        kept = {new: first for new, first in zip(new_numbers, before._first_numbers) if new != REMOVED}
        free = max((first + self._sizes[shard] for shard, first in kept.items()), default=0)
        for shard in range(self.shards):
            if shard not in kept:
                kept[shard], free = free, free + self._sizes[shard]
        numbers = [kept[shard] for shard in range(self.shards)]
        return self if numbers == self._first_numbers else replace(self, first_numbers=numbers)
