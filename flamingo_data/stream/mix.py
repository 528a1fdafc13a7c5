"""Mixers: stages that interleave a lane's sources. The sequence does not depend on which rank runs the lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, cast

from flamingo_data.order.counted import CountedGrid
from flamingo_data.order.mixing import Credits, Schedule, shares_of
from flamingo_data.order.shards import ShardGrid
from flamingo_data.state.positions import LanePosition
from flamingo_data.stream.spec import Lane
from flamingo_data.stream.stage import Item, Stage
from flamingo_data.task import PackableTask, Pieces


class InTurn:
    """Reads each source to its end, one after another. It is also the base of the other mixers."""

    def __init__(self, sources: Sequence[Stage[Item]], lane: Lane, number: int) -> None:
        self._sources, self.stats = sources, sources[0].stats

    def take(self) -> Item | None:
        for source in self._sources:
            if item := source.take():
                return item
        return None

    def position(self) -> LanePosition:
        return {"read": [source.position()["read"] for source in self._sources]}


class FixedMixer(InTurn):
    """Alternates between the sources in a fixed pattern that follows their weights."""

    def __init__(self, sources: Sequence[Stage[Item]], lane: Lane, number: int, *, weights: Sequence[float]) -> None:
        super().__init__(sources, lane, number)
        # The order of whole shards is older than `shares_of`, and takes its weights as they are written.
        is_older = all(isinstance(order.grid, ShardGrid) for order in lane.orders)
        shares = weights if is_older else shares_of(weights)
        self._schedule, self._turn = Schedule(shares, number, lane.layout.lanes), lane.saved.get("mix", 0)

    def take(self) -> Item | None:
        self._turn += 1
        return self._sources[self._schedule.source_at(self._turn - 1)].take()

    def position(self) -> LanePosition:
        return {**super().position(), "mix": self._turn}


class PassMixer(FixedMixer):
    """Weights the sources by their sample counts, so that all end together. If one ends early, the others go on."""

    def __init__(self, sources: Sequence[Stage[Item]], lane: Lane, number: int) -> None:
        samples = [max(1, cast(CountedGrid, order.grid).samples) for order in lane.orders]
        super().__init__(sources, lane, number, weights=samples)

    def take(self) -> Item | None:
        return super().take() or InTurn.take(self)


class CreditMixer(InTurn):
    """Takes from the source that is furthest behind its share.

    Weights may follow a schedule, and `cost` says what they are shares of: samples or tokens.
    """

    def __init__(
        self, sources: Sequence[Stage[Item]], lane: Lane, number: int, *, cost: Callable[[Lane, Item], int]
    ) -> None:
        super().__init__(sources, lane, number)
        owed = lane.saved.get("owed") or Credits.staggered(len(sources), number, lane.layout.lanes)
        self._credits = Credits([source.weight for source in lane.spec.sources], owed)
        self._lane, self._cost = lane, cost

    def take(self) -> Item | None:
        source = self._credits.source_at(self._lane.step)
        if item := self._sources[source].take():
            self._credits.charge(source, self._cost(self._lane, item))
        return item

    def position(self) -> LanePosition:
        return {**super().position(), "owed": self._credits.owed}


def one_sample(lane: Lane, item: Item) -> int:
    return 1


def its_tokens(lane: Lane, item: Item) -> int:
    task = cast(PackableTask, lane.spec.sources[item.origins[0].source].task)
    costs = map(task.cost, item.value if isinstance(item.value, Pieces) else [item.value])
    return max(1, sum(int(cost[0] if isinstance(cost, Sequence) else cost) for cost in costs))
