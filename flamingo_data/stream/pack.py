"""Packs a lane's examples into rows, a block at a time. Resume rebuilds the block from the cursors at its start."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from operator import add, le, lt

from flamingo_data.randomness import permutation
from flamingo_data.state.positions import LanePosition
from flamingo_data.stream.mix import Lane
from flamingo_data.stream.prepare import Outcome
from flamingo_data.task import PackableTask, Pieces

Amounts = Sequence[int]


class PackedLane:
    def __init__(self, lane: Lane, task: PackableTask, block_rows: int, taken: int, shuffled: bool) -> None:
        self._lane, self._task, self._block_rows, self._shuffled = lane, task, block_rows, shuffled
        self._start, self._taken = lane.position(), taken
        self._rows: deque[list[Outcome]] = deque()

    def take(self) -> list[Outcome] | None:
        """The examples of the next row, or None at the end of an evaluation pass."""
        if not self._rows:
            self._rows = deque(self._next_block()[self._taken :])
            if self._taken:
                self._lane.tally.drain()  # The run that saved the state has counted this block's skips.
        if not self._rows:
            return None
        row = self._rows.popleft()
        self._taken += 1
        if not self._rows:
            self._start, self._taken = self._lane.position(), 0
        return row

    def position(self) -> LanePosition:
        return self._start._replace(taken=self._taken)

    def _next_block(self) -> list[list[Outcome]]:
        budget, block = self._task.budget(), self._task.block_budget(self._block_rows)
        pieces: list[Outcome] = []
        costs: list[Amounts] = []
        total: Amounts = [0] * len(budget)
        while all(map(lt, total, block)) and (taken := self._lane.take()):
            for index, piece in enumerate(taken.result if isinstance(taken.result, Pieces) else [taken.result]):
                pieces.append(taken._replace(result=piece, is_first_piece=index == 0))
                costs.append(self._task.cost(piece))
                total = list(map(add, total, costs[-1]))
        rows = [[pieces[index] for index in row] for row in pack(costs, budget)]
        if self._shuffled:  # They come out sorted by length.
            rows = [rows[index] for index in permutation(len(rows), "rows", *(piece.place for piece in pieces[:1]))]
        return rows


def pack(costs: Sequence[Amounts], budget: Amounts) -> list[list[int]]:
    """Best fit decreasing: from the longest down, put each in the fullest row that has room in every amount."""
    rows: list[list[int]] = []
    used: list[Amounts] = []
    for index in sorted(range(len(costs)), key=lambda index: -costs[index][0]):
        totals = ([*map(add, amounts, costs[index])] for amounts in used)
        fitting = [(total, row) for row, total in enumerate(totals) if all(map(le, total, budget))]
        if fitting:
            total, row = max(fitting)
            rows[row].append(index)
            used[row] = total
        else:
            rows.append([index])
            used.append(costs[index])
    return rows
