"""Dealt rows are within their budget, leave nothing waiting for long, and come in every order of cost alike."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from flamingo_data.order.balancing import deal, turn_of
from tests.order.test_packing import fits, problems


@settings(max_examples=60, deadline=None)
@given(problems().filter(lambda problem: problem[0]), st.integers(1, 8))
def test_rows_are_within_the_budget_and_share_no_example(problem, count):
    costs, budget = problem
    rows = deal(costs, [0] * len(costs), budget, count)
    placed = [index for row in rows for index in row]
    assert 0 < len(rows) <= count
    assert len(placed) == len(set(placed))
    assert all(row and fits(row, costs, budget) for row in rows)


def test_an_example_that_fills_rows_worse_than_others_is_not_left_over_for_long():
    rng, pool, longest_wait = random.Random(0), [], 0
    for _ in range(60):
        while sum(length for length, _ in pool) < 900:
            pool.append((rng.randint(51, 99), 0))
        rows = deal([(length, 0) for length, _ in pool], [waits for _, waits in pool], (100, 100), 8)
        pool = [(length, waits + 1) for index, (length, waits) in enumerate(pool) if [index] not in rows]
        longest_wait = max(longest_wait, *(waits for _, waits in pool))
    assert longest_wait <= 3


def test_each_turn_of_a_block_gets_each_rank_of_cost_equally_often():
    counts = Counter()
    for block in range(1000):
        left = [*range(4)]
        counts.update((turn, left.pop(turn_of(len(left), 0, 4 * block + turn))) for turn in range(4))
    assert len(counts) == 16
    assert 200 < min(counts.values()) <= max(counts.values()) < 300
