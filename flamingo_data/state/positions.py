"""Places in the stream. They are a few integers, from which every buffer can be rebuilt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

#: Each stage's part, under the stage's name, as integers in lists. A stage that finds none is at its start.
LanePosition = Mapping[str, Any]

#: Where one example can be made again: its source, the visit that found it, its offset, its shard, and its piece.
SampleAddress = Sequence[int]


class Position(NamedTuple):
    """Where one rank's lanes stand."""

    #: With the seed, it selects the order: it is the epoch at which the stream began.
    plan: int
    lanes: Mapping[int, LanePosition]
    #: Batches since the run began.
    step: int = 0
    #: Whether the stream goes on from what an earlier phase left, as opposed to having begun with whole passes.
    inherits: bool = False

    @classmethod
    def fresh(cls, plan: int, step: int = 0) -> Position:
        return cls(plan, {}, step)

    def of(self, lane: int) -> LanePosition:
        return self.lanes.get(lane, {})

    @property
    def is_fresh(self) -> bool:
        return not any(self.lanes.values())
