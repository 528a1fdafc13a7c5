"""The examples of all sources, in one sequence that does not depend on which rank runs the lane."""

from __future__ import annotations

from collections.abc import Sequence

from flamingo_data.order.mixing import Schedule
from flamingo_data.state.positions import LanePosition
from flamingo_data.stream.stage import Item, Stage


class Mixer:
    def __init__(self, sources: Sequence[Stage[Item]], saved: LanePosition, schedule: Schedule | None) -> None:
        """Without a schedule, each source is read to its end in turn. The sources count in one tally."""
        self._sources, self._schedule, self.tally = sources, schedule, sources[0].tally
        self._turn: int = saved.get("mix", 0)

    def take(self) -> Item | None:
        if self._schedule:
            self._turn += 1
            return self._sources[self._schedule.source_at(self._turn - 1)].take()
        for source in self._sources:
            if item := source.take():
                return item
        return None

    def position(self) -> LanePosition:
        return {"read": [source.position()["read"] for source in self._sources], "mix": self._turn}
