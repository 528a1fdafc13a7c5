"""The packer of `balance: false`, and of runs that were stored in formats 1 and 2.

It packs a block of decoded examples at a time. Resume rebuilds the block from the position at its start.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from operator import add, le, lt
from typing import Any

from flamingo_data.common.randomness import permutation
from flamingo_data.order.packing import Amounts, pack
from flamingo_data.state.positions import LanePosition
from flamingo_data.stream.pieces import examples_in, too_large_for_row
from flamingo_data.stream.spec import Lane
from flamingo_data.stream.stage import Item, Provenance, Stage
from flamingo_data.task import PackableTask


class Packer:
    """A stage whose items are packed rows. Each has a list of examples as its value."""

    def __init__(self, examples: Stage[Item], lane: Lane, *, task: PackableTask, block_rows: int) -> None:
        self._examples, self._task, self._block_rows, self._shuffles = examples, task, block_rows, lane.spec.training
        self._start, self.stats = examples.position(), examples.stats
        self._taken: int = lane.saved.get("pack", 0)
        self._rows: deque[Item] = deque()
        self._lane, self._watchdog = lane, lane.late_watchdog("pack", 0)
        self._step: int = lane.saved.get("packed_at", lane.step)

    def take(self) -> Item | None:
        if not self._rows:
            now = self._lane.step
            self._step = self._lane.step = self._step if self._taken else now
            self._rows, self._lane.step = deque(self._next_block()[self._taken :]), now
            if self._taken:
                self.stats.drain()  # The run that saved the state has counted this block's skips.
        if not self._rows:
            return None
        row = self._rows.popleft()
        self._taken += 1
        if not self._rows:
            self._start, self._taken = self._examples.position(), 0
        return row

    def position(self) -> LanePosition:
        if not self._taken:
            return self._start
        held = [origin.address for row in self._rows for origin in row.origins]
        own = {"pack": self._taken, "packed_at": self._step, "held": held}
        return {**self._start, **own, "reached": self._examples.position()}

    def _next_block(self) -> list[Item]:
        budget, block = self._task.budget(), self._task.block_budget(self._block_rows)
        pieces, origins, costs = [], [], []
        total: Amounts = [0] * len(budget)
        while all(map(lt, total, block)) and (item := self._examples.take()):
            for piece, origin in examples_in(self._lane.spec.sources[item.origins[0].source].task, item):
                if cost := self._cost(piece, origin, budget):
                    pieces.append(piece)
                    origins.append(origin)
                    costs.append(cost)
                    total = list(map(add, total, cost))
        rows = [Item([pieces[k] for k in row], tuple(origins[k] for k in row)) for row in pack(costs, budget)]
        if rows and self._shuffles:  # They come out sorted by length.
            key = "Place(source={}, entry={}, offset={})".format(*origins[0].address)  # Saved states rely on this text.
            rows = [rows[index] for index in permutation(len(rows), "rows", key)]
        return rows

    def _cost(self, example: Any, origin: Provenance, budget: Amounts) -> Amounts | None:
        """What the example takes of a row. If no row can hold it, count a skip and return None."""
        cost = self._task.cost(example)
        amounts = cost if isinstance(cost, Sequence) else (cost,)
        if all(map(le, amounts, budget)):
            self._watchdog.accepted()
            return amounts
        skipped = too_large_for_row(self._task, example), self._lane.spec.label(origin)
        self.stats.skip(*skipped, origin.key)
        self._watchdog.skipped(*skipped, origin.key)
        return None
