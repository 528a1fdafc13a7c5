"""Rows that are full and cost the model about the same, so that no rank waits for another.

A row's cost has two parts: its images or patches, for the vision tower, and the sum of its examples' squared lengths,
for attention. Each lane evens those out among a block of its own rows. What is left uneven, such as a row of one long
text, all lanes give in the same step, by sorting their blocks and permuting them alike. No rank needs to hear from
another. All of it is in integers, so every machine deals the same rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flamingo_data.common.randomness import hash64
from flamingo_data.order.packing import Amounts

Integers = NDArray[np.int64]

#: A row's mean load, in each of tokens, images and squared lengths.
_UNIT = 1 << 12
#: An example that was left over so often is placed before all others.
_OVERDUE = 2
#: In an exchange, a fuller row counts so many times as much as more even images.
_FILL_WEIGHT = 16
_MOST_SWAPS, _MOST_CANDIDATES = 3, 128


def fullness(total: Amounts, budget: Amounts) -> int:
    """How many whole rows these amounts would fill."""
    return max(amount // most for amount, most in zip(total, budget))


def rows_to_choose_from(rows: int) -> int:
    """A few rows' worth beyond a block gives a choice of examples to close its gaps."""
    return rows + 1 + rows // 32


def deal(costs: Sequence[Amounts], waits: Sequence[int], budget: Amounts, rows: int) -> list[list[int]]:
    """Up to so many rows of examples' indices, from the cheapest row to the dearest. Other examples are left over.

    The examples are in the order of their arrival, and `waits` says how often each was left over before.
    """
    amounts, limits = np.array(costs, np.int64), np.array(budget, np.int64)
    # With more to choose from, a short block would draw the best fillers far ahead of their turn.
    near = slice(_earliest(amounts, limits, rows_to_choose_from(rows) + 1))
    block = _Block(amounts[near], limits, rows)
    block.spread(np.array(waits[near]))
    block.fill(np.array(waits[near]) == 0)
    return block.by_cost()


def turn_of(left: int, seed: int, number: int) -> int:
    """Which of `left` things, from the cheapest to the dearest, a lane gives as its `number`th.

    All lanes draw the same quantile, and each order of a block is equally likely.
    """
    return hash64(seed, "balance", number) * left >> 64


def _earliest(costs: Integers, budget: Integers, rows: int) -> int:
    """How many of the first examples so many rows have room for."""
    return max(1, int((-(-costs.cumsum(0) // budget) <= rows).all(1).sum()))


class _Block:
    def __init__(self, costs: Integers, budget: Integers, rows: int) -> None:
        self._costs, self._rows = costs, rows
        self._room = np.tile(budget, (rows, 1))
        #: Each example's row, or -1.
        self._row_of = np.full(len(costs), -1)
        self._due = _earliest(costs, budget, rows)  # Later ones only fill gaps.
        tokens, images = costs[:, 0], costs[:, -1]
        loads = np.stack([tokens, images, tokens * tokens // budget[0]], 1)
        self._loads = loads * _UNIT * rows // np.maximum(1, loads[: self._due].sum(0))

    def spread(self, waits: Integers) -> None:
        """From the largest down, put each example that is due in the row where it adds least to the unevenness."""
        loads, due = np.zeros((self._rows, 3), np.int64), slice(self._due)
        order = np.lexsort((-self._loads[due].max(1), -np.maximum(waits[due], _OVERDUE - 1)))
        for index in order.tolist():
            fitting = np.flatnonzero((self._costs[index] <= self._room).all(1))
            if len(fitting):
                row = fitting[(loads[fitting] @ self._loads[index]).argmin()]
                self._move(index, row)
                loads[row] += self._loads[index]

    def fill(self, may_leave: NDArray[np.bool_]) -> None:
        """Close each row's gap with examples that are left over: add the longest that fits, and then exchange."""
        for row in np.argsort(-self._room[:, 0], kind="stable").tolist():
            while self._add(row):
                pass
            for _ in range(_MOST_SWAPS):
                if not self._swap(row, may_leave):
                    break

    def by_cost(self) -> list[list[int]]:
        rows = [np.flatnonzero(self._row_of == row) for row in range(self._rows)]
        rows.sort(key=lambda row: int(self._loads[row, 1:].sum()))
        return [row.tolist() for row in rows if len(row)]

    def _add(self, row: int) -> bool:
        fitting = np.flatnonzero((self._row_of < 0) & (self._costs <= self._room[row]).all(1))
        if len(fitting):
            self._move(fitting[self._costs[fitting, 0].argmax()], row)
        return bool(len(fitting))

    def _swap(self, row: int, may_leave: NDArray[np.bool_]) -> bool:
        inside = np.flatnonzero((self._row_of == row) & may_leave)[-_MOST_CANDIDATES:]
        outside = np.flatnonzero(self._row_of < 0)[:_MOST_CANDIDATES]
        if not (len(inside) and len(outside)):
            return False
        fits = (self._costs[outside] - self._costs[inside, None] <= self._room[row]).all(2)
        change = self._loads[outside] - self._loads[inside, None]
        excess = self._loads[self._row_of == row, 1].sum() - _UNIT
        gains = fits * (_FILL_WEIGHT * change[..., 0] + abs(excess) - abs(excess + change[..., 1]))
        leaving, entering = divmod(int(gains.argmax()), len(outside))
        if gains[leaving, entering] <= 0:
            return False
        self._room[row] += self._costs[inside[leaving]]
        self._row_of[inside[leaving]] = -1
        self._move(outside[entering], row)
        return True

    def _move(self, index: int, row: int) -> None:
        self._row_of[index] = row
        self._room[row] -= self._costs[index]
