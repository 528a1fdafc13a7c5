"""Which examples share a row."""

from __future__ import annotations

from collections.abc import Sequence
from operator import add, le

Amounts = Sequence[int]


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
