"""Places in the stream. They are a few integers, from which every buffer can be rebuilt."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

#: Each stage's part, under the stage's name, as integers in tuples. A stage that finds none is at its start.
LanePosition = Mapping[str, Any]

#: A reader's part: the number of its next slice and, for each open one, its number, the offset of its window in
#: the shard, and the samples taken from that window.
Cursor = tuple[int, ...]
START: Cursor = (0,)

#: Where one sample can be read again: its source, the visit to its shard, and its offset there.
SampleAddress = tuple[int, int, int]


class Position(NamedTuple):
    """Where one rank's lanes stand."""

    #: With the seed, it selects the order: it is the epoch at which the stream began.
    plan: int
    lanes: Mapping[int, LanePosition]

    @classmethod
    def fresh(cls, plan: int) -> Position:
        return cls(plan, {})

    def of(self, lane: int) -> LanePosition:
        return self.lanes.get(lane, {})

    @property
    def is_fresh(self) -> bool:
        return not any(self.lanes.values())
