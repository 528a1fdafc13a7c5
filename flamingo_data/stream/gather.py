"""The last stage, where a rank's lanes meet: its items are the rows of one batch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from flamingo_data.order.layout import Layout
from flamingo_data.state.positions import LanePosition, Position
from flamingo_data.stream.stage import Item, Stage


class Gatherer(ABC):
    def __init__(self, lanes: Mapping[int, Stage[Any]], layout: Layout, saved: Position) -> None:
        self._lanes, self._layout = lanes, layout

    @abstractmethod
    def take(self) -> list[Item] | None: ...

    def position(self) -> dict[int, LanePosition]:
        return {number: lane.position() for number, lane in self._lanes.items()}


class RowsInTurn(Gatherer):
    """Equally many rows from each lane."""

    def take(self) -> list[Item] | None:
        lanes = self._lanes.values()
        return [row for _ in range(self._layout.rows_per_lane) for lane in lanes if (row := lane.take())] or None


class BatchesInTurn(Gatherer):
    """A whole batch from the lane that has given the fewest."""

    def __init__(self, lanes: Mapping[int, Stage[Any]], layout: Layout, saved: Position) -> None:
        super().__init__(lanes, layout, saved)
        self._taken: dict[int, int] = {number: saved.of(number).get("batches", 0) for number in lanes}

    def take(self) -> list[Item] | None:
        behind = min(self._taken, key=self._taken.__getitem__)
        self._taken[behind] += 1
        return self._lanes[behind].take()

    def position(self) -> dict[int, LanePosition]:
        return {number: {**parts, "batches": self._taken[number]} for number, parts in super().position().items()}
