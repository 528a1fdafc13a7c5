"""Cuts shards into blocks, which each pass shuffles. This is the order of `shuffle: blocks`."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from flamingo_data.common.limits import MB
from flamingo_data.common.randomness import hash64, permuted
from flamingo_data.order.slices import Grid, ShardSlice

_FEWEST_SLOTS, _MOST_SLOTS = 16, 64
# Entering a block wastes about one sample's bytes.
_FEWEST_SAMPLES, _ENOUGH_SAMPLES = 6, 16
# Blocks differ a little, so lanes are only level if each has more than one window of them in a pass.
_WINDOWS_PER_PASS = 2
_BYTES_WORTH_A_REQUEST = 1 * MB


@dataclass(frozen=True)
class BlockGrid(Grid):
    #: Runs of consecutive shards, each as [number of shards, blocks in each shard].
    runs: Sequence[Sequence[int]]
    slots: int
    window_samples: int
    window_bytes: int
    #: Whether blocks are drawn with replacement.
    resampled: bool = False

    @cached_property
    def _first_shards(self) -> list[int]:
        """The number of each run's first shard, and at the end the number of all shards."""
        return list(accumulate((count for count, _ in self.runs), initial=0))

    @cached_property
    def _first_blocks(self) -> list[int]:
        return list(accumulate((count * parts for count, parts in self.runs), initial=0))

    @property
    def shards(self) -> int:  # type: ignore[override]
        return self._first_shards[-1]

    def __len__(self) -> int:
        return self._first_blocks[-1]

    def slice_at(self, key: str, pass_number: int, place: int) -> ShardSlice:
        first_shards, first_blocks = self._first_shards, self._first_blocks
        size = first_blocks[-1]
        block = hash64(key, pass_number, place) % size if self.resampled else permuted(place, size, key, pass_number)
        run = bisect.bisect(first_blocks, block) - 1
        _, parts = self.runs[run]
        shard, part = divmod(block - first_blocks[run], parts)
        return ShardSlice(first_shards[run] + shard, self.slots, self.window_samples, self.window_bytes, part, parts)

    def parts_of(self, shard: int) -> int:
        _, parts = self.runs[bisect.bisect(self._first_shards, shard) - 1]
        return parts

    def over(self, shards: Sequence[int]) -> BlockGrid:
        return replace(self, runs=_runs([*map(self.parts_of, shards)]))


class SourceSize(NamedTuple):
    """What is known of a source's size. Lengths are in the source's own unit, which is bytes for a tar."""

    shards: int
    #: Of all shards, or of a few that stand for the rest. One that cannot be read has length 0.
    lengths: Mapping[int, int]
    sample_length: float
    sample_bytes: float
    #: The shortest block that the source can read well.
    grain: int = 1


class LaneBudget(NamedTuple):
    """The samples and bytes of the source that one lane may hold, its share of the mixture, and the lane's rows in a
    batch.
    """

    samples: int
    bytes: float
    share: float
    rows: int


def choose_grid(size: SourceSize, lanes: int, budget: LaneBudget, resampled: bool) -> BlockGrid:
    """Choose the size of the blocks and how many a lane keeps open.

    Blocks are as large as the budget allows, and smaller when data is scarce, but not so small that reading them wastes
    bytes.
    """
    readable = [length for length in size.lengths.values() if length]
    is_exact = len(size.lengths) == size.shards
    length = sum(readable) if is_exact else sum(readable) / len(readable) * size.shards
    lane_samples = length / size.sample_length / lanes
    room = max(1, min(budget.samples, budget.bytes / size.sample_bytes))

    slots = min(max(_FEWEST_SLOTS, budget.rows), _MOST_SLOTS)
    levelling = max(lane_samples / slots / _WINDOWS_PER_PASS, min(lane_samples / slots, _ENOUGH_SAMPLES))
    # A source with a small share of each batch needs fewer slots, and can spend its memory on fewer requests.
    large = min(_BYTES_WORTH_A_REQUEST / size.sample_bytes, room / math.ceil(slots * budget.share))
    samples = min(max(min(levelling, max(room / slots, large)), _FEWEST_SAMPLES), room)
    slots = max(1, min(slots, int(room / samples + 1e-6)))

    # A lane's last blocks of a pass should fill its slots too, or a batch would hold neighbours.
    windows = lane_samples / max(samples, size.grain / size.sample_length) / slots
    if windows < 1:
        per_lane = max(1, round(windows * slots))
    else:
        per_lane = slots * (int(windows) if lane_samples / int(windows) <= room else math.ceil(windows))
    if is_exact:
        runs = _runs(_apportioned([size.lengths[shard] for shard in range(size.shards)], per_lane * lanes))
    else:
        runs = [[size.shards, max(1, round(per_lane * lanes / size.shards))]]
    # A window is twice the usual block, so that few are split, and one from a much larger shard is held in pieces.
    # Where the grain makes every block larger than that, all windows are full, and have to fit as they are.
    usual = max(samples, lane_samples / per_lane)
    held = room / slots / 2 if usual > 2 * room / slots else min(usual, room / slots)
    return BlockGrid(runs, slots, math.ceil(2 * room / slots), math.ceil(2 * held * size.sample_bytes), resampled)


def _apportioned(lengths: Sequence[int], blocks: int) -> list[int]:
    """Divide `blocks` among shards in proportion to their lengths, by largest remainder, with at least one each."""
    total = sum(lengths)
    parts = [max(1, length * blocks // total) for length in lengths]
    shortest = sorted(range(len(parts)), key=lambda shard: parts[shard] * total - lengths[shard] * blocks)
    for shard in shortest[: max(0, blocks - sum(parts))]:
        parts[shard] += 1
    return parts


def _runs(parts: Sequence[int]) -> list[list[int]]:
    return [[len(list(run)), count] for count, run in groupby(parts)]
