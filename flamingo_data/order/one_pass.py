"""The order of an epoch that ends with its data. Blocks are counted, so lanes differ by one sample at most."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from flamingo_data.common.randomness import hash64, permutation
from flamingo_data.order.counted import CountedBlock, CountedGrid
from flamingo_data.order.passes import START, Cursor, Order, next_index, open_slices
from flamingo_data.order.slices import REMOVED, Grid, ShardSlice


class _Pass(NamedTuple):
    """Its shuffled blocks, and where each starts among its samples."""

    parts: list[ShardSlice]
    starts: list[int]


@dataclass(frozen=True)
class OnePass(Order):
    """Shuffles the blocks, and gives each lane an equal run of their samples. Under `repeat` it does so for each pass.

    After resharding, the rest of the epoch is in `backlog`, and `first_pass` is 1.
    """

    grid: CountedGrid
    #: Together they choose the samples of a fractional `repeat`.
    run_key: str = ""
    epoch: int = 0

    @cached_property
    def _passes(self) -> list[_Pass]:
        passes = []
        for number, blocks in enumerate(self._blocks_by_pass(self.grid)):
            key = f"{self.key}/pass/{number}" if number else self.key
            shuffled = [blocks[place] for place in permutation(len(blocks), key).tolist()]
            starts = accumulate((block.samples for block in shuffled), initial=0)
            passes.append(_Pass([block.part for block in shuffled], list(starts)))
        return passes

    @cached_property
    def _dealt(self) -> dict[int, Sequence[ShardSlice]]:
        return {}

    def in_epoch(self, run_key: str, epoch: int) -> Order:
        return replace(self, run_key=run_key, epoch=epoch)

    def slice_at(self, lane: int, index: int) -> ShardSlice | None:
        slices = self._slices(lane)
        return slices[index] if index < len(slices) else None

    def passes_made(self, cursors: Mapping[int, Cursor]) -> float:
        done = sum(self._slices_done(lane, cursor) for lane, cursor in cursors.items())
        slices = sum(len(self._slices(lane)) for lane in cursors)
        return self.passes_before + max(0, self.grid.passes - self.passes_before) * (done / slices if slices else 1)

    def resharded(
        self, cursors: Sequence[Cursor], grid: Grid, new_numbers: Sequence[int], lanes: int, own: range
    ) -> Order:
        """Another `repeat` holds from the next epoch on, or from this one if it has not begun."""
        assert isinstance(grid, CountedGrid)
        grid = grid.following(self.grid, new_numbers)
        if grid.passes != self.grid.passes and not self.first_pass and all(tuple(each) == START for each in cursors):
            return OnePass(self.key, lanes, grid)
        left: list[ShardSlice] = []
        for lane, cursor in enumerate(cursors):
            slices = self._slices(lane)
            left += [slices[index].resumed_at(*numbers) for index, *numbers in open_slices(cursor)]
            left += slices[next_index(cursor) :]
        left = [part._replace(shard=new) for part in left if (new := new_numbers[part.shard]) != REMOVED]
        kept = set(new_numbers)
        visits = max(self.first_visit, (len(self.grid) * math.ceil(self.grid.passes) + 1) * self.lanes)
        parts = [block.part for blocks in self._blocks_by_pass(grid) for block in blocks]
        left += [part._replace(visit=visits + place) for place, part in enumerate(parts) if part.shard not in kept]
        left = [left[place] for place in permutation(len(left), self.key, visits).tolist()]
        left.sort(key=lambda part: part.pass_number)
        backlog, made = {lane: left[lane::lanes] for lane in own}, self.passes_made(dict(enumerate(cursors)))
        return OnePass(self.key, lanes, grid, 1, visits + len(parts), (), len(left), backlog, made)

    def _blocks_by_pass(self, grid: CountedGrid) -> list[list[CountedBlock]]:
        return [[*grid.blocks_of(n, hash64(self.run_key), self.epoch)] for n in range(math.ceil(grid.passes))]

    def _slices(self, lane: int) -> Sequence[ShardSlice]:
        if self.first_pass:
            return self.backlog.get(lane, ())
        if lane not in self._dealt:
            self._dealt[lane] = list(self._deal(lane))
        return self._dealt[lane]

    def _deal(self, lane: int) -> Iterator[ShardSlice]:
        earlier = 0
        for number, (parts, starts) in enumerate(self._passes):
            samples = starts[-1]
            first, stop = (self._before(n, earlier + samples) - self._before(n, earlier) for n in (lane, lane + 1))
            # One lane also reads each block without samples, so that its error is reported.
            begin = min(bisect.bisect_left(starts, first), bisect.bisect(starts, first) - 1)
            end = len(parts) if stop == samples else bisect.bisect_left(starts, stop)
            for place in range(begin, end) if first < stop or not lane else ():
                yield parts[place]._replace(
                    first=max(0, first - starts[place]),
                    stop=stop - starts[place] if stop < starts[place + 1] else 0,
                    visit=(number * len(parts) + place) * self.lanes + lane,
                )
            earlier += samples

    def _before(self, lane: int, samples: int) -> int:
        """How many of an epoch's first `samples` go to the lanes before this one.

        Over several passes, the lanes take turns at the odd ones.
        """
        each, odd = divmod(samples, self.lanes)
        return each * lane + (min(odd, lane) if self.grid.passes > 1 else -(-odd * lane // self.lanes))
