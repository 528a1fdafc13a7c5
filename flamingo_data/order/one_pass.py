"""The order of an epoch that is exactly one pass. Blocks are counted, so lanes differ by one sample at most."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from flamingo_data.common.randomness import permutation
from flamingo_data.order.passes import Cursor, Order, next_index, open_slices
from flamingo_data.order.slices import REMOVED, Grid, ShardSlice


@dataclass(frozen=True)
class CountedGrid(Grid):
    """A grid that knows the number of samples in each block."""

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
        return sum(map(sum, self.counts))

    @cached_property
    def _blocks(self) -> list[tuple[int, int]]:
        return [(shard, part) for shard, counts in enumerate(self.counts) for part in range(len(counts))]

    def __len__(self) -> int:
        return len(self._blocks)

    def slice_at(self, key: str, pass_number: int, place: int) -> ShardSlice:
        shard, part = self._blocks[place]
        parts = len(self.counts[shard]) * self.is_cut
        return ShardSlice(shard, self.slots, self.window_samples, self.window_bytes, part, parts)

    def over(self, shards: Sequence[int]) -> CountedGrid:
        return replace(self, counts=[self.counts[shard] for shard in shards])


@dataclass(frozen=True)
class OnePass(Order):
    """Shuffles the blocks once, and gives each lane an equal run of their samples.

    After resharding, the rest of the pass is in `backlog`, and `first_pass` is 1.
    """

    grid: CountedGrid

    @cached_property
    def _shuffled(self) -> tuple[list[ShardSlice], list[int]]:
        """The blocks, and where each starts among the samples."""
        parts = [self.grid.slice_at(self.key, 0, place) for place in permutation(len(self.grid), self.key).tolist()]
        return parts, list(accumulate((self.grid.counts[part.shard][part.part] for part in parts), initial=0))

    @cached_property
    def _dealt(self) -> dict[int, Sequence[ShardSlice]]:
        return {}

    def slice_at(self, lane: int, index: int) -> ShardSlice | None:
        slices = self._slices(lane)
        return slices[index] if index < len(slices) else None

    def passes_made(self, cursors: Mapping[int, Cursor]) -> float:
        done = sum(self._slices_done(lane, cursor) for lane, cursor in cursors.items())
        slices = sum(len(self._slices(lane)) for lane in cursors)
        return self.passes_before + (1 - self.passes_before) * (done / slices if slices else 1)

    def resharded(
        self, cursors: Sequence[Cursor], grid: Grid, new_numbers: Sequence[int], lanes: int, own: range
    ) -> Order:
        assert isinstance(grid, CountedGrid)
        left: list[ShardSlice] = []
        for lane, cursor in enumerate(cursors):
            slices = self._slices(lane)
            left += [slices[index].resumed_at(*numbers) for index, *numbers in open_slices(cursor)]
            left += slices[next_index(cursor) :]
        left = [part._replace(shard=new) for part in left if (new := new_numbers[part.shard]) != REMOVED]
        kept, visits = set(new_numbers), max(self.first_visit, (len(self.grid) + 1) * self.lanes)
        blocks = (grid.slice_at(self.key, 0, place)._replace(visit=visits + place) for place in range(len(grid)))
        left += [part for part in blocks if part.shard not in kept]
        left = [left[place] for place in permutation(len(left), self.key, visits).tolist()]
        backlog, made = {lane: left[lane::lanes] for lane in own}, self.passes_made(dict(enumerate(cursors)))
        return OnePass(self.key, lanes, grid, 1, visits + len(grid), (), len(left), backlog, made)

    def _slices(self, lane: int) -> Sequence[ShardSlice]:
        if self.first_pass:
            return self.backlog.get(lane, ())
        if lane in self._dealt:
            return self._dealt[lane]
        parts, starts = self._shuffled
        first, stop = (-(-starts[-1] * each // self.lanes) for each in (lane, lane + 1))
        # One lane also reads each block without samples, so that its error is reported.
        begin = min(bisect.bisect_left(starts, first), bisect.bisect(starts, first) - 1)
        end = len(parts) if stop == starts[-1] else bisect.bisect_left(starts, stop)
        self._dealt[lane] = [
            parts[place]._replace(
                first=max(0, first - starts[place]),
                stop=stop - starts[place] if stop < starts[place + 1] else 0,
                visit=place * self.lanes + lane,
            )
            for place in (range(begin, end) if first < stop or not lane else ())
        ]
        return self._dealt[lane]
