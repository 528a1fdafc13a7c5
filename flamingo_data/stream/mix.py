"""A logical reader: the examples of all sources, mixed. Its sequence does not depend on which rank runs it."""

from __future__ import annotations

from collections.abc import Sequence

from flamingo_data.order.mixing import Schedule
from flamingo_data.state.positions import LanePosition
from flamingo_data.stream.prepare import Feed, Outcome
from flamingo_data.stream.stats import Tally


class Lane:
    def __init__(self, feeds: Sequence[Feed], schedule: Schedule | None, turn: int, tally: Tally) -> None:
        """Without a schedule, each source is read to its end in turn. `tally` is the one that the feeds count in."""
        self.feeds, self.tally = feeds, tally
        self._schedule, self._turn = schedule, turn

    def take(self) -> Outcome | None:
        """The next example, or None at the end of an evaluation pass."""
        if self._schedule:
            self._turn += 1
            return self.feeds[self._schedule.source_at(self._turn - 1)].take()
        for feed in self.feeds:
            if outcome := feed.take():
                return outcome
        return None

    def position(self) -> LanePosition:
        return LanePosition(tuple(feed.cursor for feed in self.feeds), self._turn)
