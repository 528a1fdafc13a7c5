"""Positions in the stream. They are a few integers, from which every buffer can be rebuilt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

#: Each stage's part, under the stage's name, as plain data. A stage that finds none is at its start.
LanePosition = Mapping[str, Any]

#: Which part of its sample a packed example covers. That is all of it, unless there is one of these keys:
#: - `part`: the stretch that its task named.
#: - `costs`: a digest of the costs of all its sample's pieces, if the task names no parts.
#: - `unknown`: a state gave only the piece's number, and the task has changed since.
#: Once its task has changed, `changed` holds the earlier values of those options.
Extent = Mapping[str, Any]

#: Where one example can be made again: its source, the visit that found it, its offset, its shard, its piece and, if a
#: packer held it, its `Extent`.
SampleAddress = Sequence[Any]


class Position(NamedTuple):
    """Where one rank's lanes stand."""

    #: The epoch at which the stream began. With the seed, it selects the order.
    order_epoch: int
    lanes: Mapping[int, LanePosition]
    #: Batches since the run began.
    step: int = 0
    #: Whether the stream goes on from what an earlier phase left, as opposed to having begun with whole passes.
    inherits: bool = False

    @classmethod
    def fresh(cls, order_epoch: int, step: int = 0) -> Position:
        return cls(order_epoch, {}, step)

    def of(self, lane: int) -> LanePosition:
        return self.lanes.get(lane, {})

    @property
    def is_fresh(self) -> bool:
        return not any(self.lanes.values())
