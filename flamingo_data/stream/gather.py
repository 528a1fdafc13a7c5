"""The last stage. It takes from all of a rank's lanes, and gives the rows of one batch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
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
    """Takes equally many rows from each lane. When a lane ends, the others fill its place."""

    def take(self) -> list[Item] | None:
        rows, lanes = list[Item](), deque(self._lanes.values())
        wanted = self._layout.rows_per_lane * len(lanes)
        while lanes and len(rows) < wanted:
            if row := lanes[0].take():
                rows.append(row)
                lanes.rotate(-1)
            else:
                lanes.popleft()
        return rows or None


class BatchesInTurn(Gatherer):
    """Takes a whole batch from the lane that has given the fewest."""

    def __init__(self, lanes: Mapping[int, Stage[Any]], layout: Layout, saved: Position) -> None:
        super().__init__(lanes, layout, saved)
        self._taken: dict[int, int] = {number: saved.of(number).get("batches", 0) for number in lanes}

    def take(self) -> list[Item] | None:
        for number in sorted(self._taken, key=self._taken.__getitem__):
            self._taken[number] += 1
            if batch := self._lanes[number].take():
                return batch
        return None

    def position(self) -> dict[int, LanePosition]:
        return {number: {**parts, "batches": self._taken[number]} for number, parts in super().position().items()}
