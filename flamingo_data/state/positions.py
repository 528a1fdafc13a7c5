"""Places in the stream. They are a few integers, from which every buffer can be rebuilt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Cursor(NamedTuple):
    """The next sample of one source in one lane."""

    entry: int
    #: Where the window starts in the entry's shard.
    offset: int = 0
    #: How many of the window's samples are used up.
    taken: int = 0


class Place(NamedTuple):
    """Where one sample can be read again."""

    source: int
    entry: int
    offset: int


class LanePosition(NamedTuple):
    cursors: tuple[Cursor, ...]
    #: The lane's step in the mixing schedule.
    turn: int = 0
    #: With packing, the rows taken from the block that starts at `cursors`. With buckets, the batches taken so far.
    taken: int = 0
    #: Samples before `cursors` that wait for their bucket to fill: those not yet decoded, and those decoded.
    unfinished: tuple[Place, ...] = ()
    finished: tuple[Place, ...] = ()

    def to_numbers(self) -> list[int]:
        triples = (*self.cursors, *self.unfinished, *self.finished)
        return [self.turn, self.taken, len(self.unfinished), *(number for triple in triples for number in triple)]

    @classmethod
    def from_numbers(cls, numbers: Sequence[int], sources: int) -> LanePosition:
        turn, taken, unfinished, *rest = numbers
        triples = [rest[start : start + 3] for start in range(0, len(rest), 3)]
        places = tuple(Place(*triple) for triple in triples[sources:])
        cursors = tuple(Cursor(*triples[source]) for source in range(sources))
        return cls(cursors, turn, taken, places[:unfinished], places[unfinished:])


class Position(NamedTuple):
    """Where one rank's lanes stand."""

    #: With the seed, it selects the plan: it is the epoch at which the stream began.
    plan: int
    lanes: Mapping[int, LanePosition]

    @classmethod
    def fresh(cls, plan: int, lanes: Iterable[int], sources: int) -> Position:
        return cls(plan, {lane: LanePosition((Cursor(lane),) * sources) for lane in lanes})

    def restarted(self, plan: int) -> Position:
        return self.fresh(plan, self.lanes, len(next(iter(self.lanes.values())).cursors))

    @property
    def is_fresh(self) -> bool:
        return self == self.restarted(self.plan)
