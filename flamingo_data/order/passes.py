"""Deals one source's slices to lanes, and reshards them when the run changes.

The slices form one endless sequence, and lane `l` of `L` takes places `l, l + L, l + 2L, ...`. First comes the backlog,
which an earlier phase's lanes had not finished, then the rest of that phase's pass, and then whole passes.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from flamingo_data.common.randomness import permutation, permuted
from flamingo_data.order.renumbering import Renumbering, followed_by, renumbered, renumbering_of
from flamingo_data.order.slices import REMOVED, Grid, ShardSlice

#: Where a lane stands: the index of the next slice to open, then four numbers for each open slice, next one first:
#: its index, its window's offset, the samples taken from that window, and the window's size, or 0 if unknown.
Cursor = Sequence[int]
START: Cursor = (0,)


def next_index(cursor: Cursor) -> int:
    """The index, among its lane's slices, of the next one to open."""
    return cursor[0]


def open_slices(cursor: Cursor) -> list[Sequence[int]]:
    """The four numbers of each open slice."""
    return [cursor[start : start + 4] for start in range(1, len(cursor), 4)]


class Layer(NamedTuple):
    """One change to a pass that was under way: its first `dropped` slices are done, and `added` is shuffled into the
    rest.
    """

    dropped: int
    added: Grid | None = None
    #: From the numbers of the shards in `added` to today's.
    renumbering: Renumbering = ()


@dataclass(frozen=True)
class Order:
    """Which slices of one source each lane reads, and how their samples are shuffled. `key` seeds both."""

    key: str
    lanes: int
    grid: Grid
    #: The number of the first whole pass, and of the first visit after the backlog.
    first_pass: int = 0
    first_visit: int = 0
    #: What is left of the pass before `first_pass`.
    rest: Sequence[Layer] = ()
    #: How many unfinished slices all lanes inherited, and the slices of the lanes that this rank knows.
    backlog_size: int = 0
    backlog: Mapping[int, Sequence[ShardSlice]] = field(default_factory=dict)
    passes_before: float = 0

    @cached_property
    def _sizes(self) -> list[int]:
        """The number of slices in the rest of the pass, before the first layer and after each."""
        sizes = [0]
        for layer in self.rest:
            sizes.append(sizes[-1] - layer.dropped + len(layer.added or ()))
        return sizes

    def slice_at(self, lane: int, index: int) -> ShardSlice | None:
        """The lane's slice with this index, or None past the end of a finite order."""
        place = lane + index * self.lanes - self.backlog_size
        if place < 0:
            return self.backlog[lane][index]
        passes, within = divmod(place - self._sizes[-1], len(self.grid))
        number = self.first_pass + max(passes, -1)
        part = self._from_rest(place) if passes < 0 else self.grid.slice_at(self.key, number, within)
        return part._replace(visit=self.first_visit + place, pass_number=number)

    def shuffle(self, part: ShardSlice, offset: int, size: int) -> Sequence[int]:
        """The order in which to take the samples of the window that starts at `offset`."""
        return permutation(size, self.key, "window", part.visit, offset).tolist()

    def random_key(self, visit: int, shard: int) -> str:
        """The key that, with a sample's offset, seeds its random choices."""
        return f"{self.key}/{visit}"

    def passes_made(self, cursors: Mapping[int, Cursor]) -> float:
        """The passes over the source so far, estimated from the cursors of these lanes."""
        dealt = self.lanes * statistics.fmean(self._slices_done(lane, cursor) for lane, cursor in cursors.items())
        inherited = self.backlog_size + self._sizes[-1]
        if dealt < inherited:
            return self.passes_before + (self.first_pass - self.passes_before) * dealt / inherited
        return self.first_pass + (dealt - inherited) / len(self.grid)

    def resharded(
        self, cursors: Sequence[Cursor], grid: Grid, new_numbers: Sequence[int], lanes: int, own: range
    ) -> Order:
        """Deal what this order's lanes have left to `lanes` new lanes, followed by passes over `grid`.

        `cursors` has every old lane's position, and `own` names the new lanes of this rank. `new_numbers` maps each old
        shard to its number in `grid`. New shards join the current pass.
        """
        ends = (
            lane + (next_index(cursor) - 1) * self.lanes + 1
            for lane, cursor in enumerate(cursors)
            if next_index(cursor)
        )
        frontier = max(self.backlog_size, *ends, 0)
        left: list[tuple[int, Sequence[int]]] = []
        for lane, cursor in enumerate(cursors):
            left += [(lane + index * self.lanes, numbers) for index, *numbers in open_slices(cursor)]
            left += [(place, ()) for place in range(lane + next_index(cursor) * self.lanes, frontier, self.lanes)]
        left.sort()

        def inherit(place: int, numbers: Sequence[int]) -> ShardSlice:
            part = self.slice_at(place % self.lanes, place // self.lanes)
            assert part
            part = part.resumed_at(*numbers) if numbers else part
            return part if part.shard == REMOVED else part._replace(shard=new_numbers[part.shard])

        dealt = frontier - self.backlog_size
        first_pass, rest = self._rest_after(dealt, new_numbers)
        if rest and (added := sorted(set(range(grid.shards)).difference(new_numbers))):
            rest.append(Layer(0, grid.over(added), renumbering_of(added)))
        backlog = {lane: [inherit(*entry) for entry in left[lane::lanes]] for lane in own}
        made = self.passes_made(dict(enumerate(cursors)))
        return Order(self.key, lanes, grid, first_pass, self.first_visit + dealt, rest, len(left), backlog, made)

    def afresh(self, key: str) -> Order:
        """The same grid from its first pass, without anything inherited, under another key."""
        return type(self)(key, self.lanes, self.grid)

    def keyed(self, key: str) -> Order:
        return replace(self, key=key)

    def in_epoch(self, run_key: str, epoch: int) -> Order:
        """For an order in which one epoch complements another. `run_key` is the same in all of them."""
        return self

    def _from_rest(self, place: int) -> ShardSlice:
        for depth in reversed(range(len(self.rest))):
            dropped, added, renumbering = self.rest[depth]
            kept = self._sizes[depth] - dropped
            if added and kept:
                place = permuted(place, self._sizes[depth + 1], self.key, "joined", self.first_pass, depth)
            if added and place >= kept:
                part = added.slice_at(self.key, self.first_pass - 1, place - kept)
                return part._replace(shard=renumbered(renumbering, part.shard))
            place += dropped
        raise IndexError("the rest of the pass is shorter than the state says")

    def _rest_after(self, dealt: int, new_numbers: Sequence[int]) -> tuple[int, list[Layer]]:
        """The next whole pass, and the layers before it, once so many slices after the backlog have been dealt."""
        if dealt > self._sizes[-1]:
            passes, last = divmod(dealt - self._sizes[-1] - 1, len(self.grid))
            return self.first_pass + passes + 1, [Layer(0, self.grid, renumbering_of(new_numbers)), Layer(last + 1)]
        layers = [layer._replace(renumbering=followed_by(layer.renumbering, new_numbers)) for layer in self.rest]
        return self.first_pass, [*layers, Layer(dealt)] if layers else []

    def _slices_done(self, lane: int, cursor: Cursor) -> float:
        done, backlog = float(next_index(cursor)), self.backlog.get(lane, ())
        for index, offset, taken, size in open_slices(cursor):
            before = backlog[index].taken if index < len(backlog) else 0
            done -= (size - taken) / (size - before) if size > before and not offset else 1
        return done


class DataOrder(Order):
    """One pass in the order of the data, for evaluation."""

    def slice_at(self, lane: int, index: int) -> ShardSlice | None:
        return super().slice_at(lane, index) if lane + index * self.lanes < len(self.grid) else None

    def shuffle(self, part: ShardSlice, offset: int, size: int) -> Sequence[int]:
        return range(size)

    def random_key(self, visit: int, shard: int) -> str:
        return f"{self.key}/{shard}"  # So that the number of ranks changes nothing.
