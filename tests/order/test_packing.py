"""Every example lands in one row, and rows are neither too full nor needlessly many."""

from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from flamingo_data.order.packing import pack


@st.composite
def problems(draw):
    budget = draw(st.lists(st.integers(1, 30), min_size=1, max_size=3))
    return draw(st.lists(st.tuples(*(st.integers(0, most) for most in budget)), max_size=30)), budget


def fits(row, costs, budget):
    return all(sum(costs[index][amount] for index in row) <= most for amount, most in enumerate(budget))


@given(problems())
def test_every_example_is_in_one_row_within_the_budget(problem):
    rows = pack(*problem)
    assert sorted(index for row in rows for index in row) == list(range(len(problem[0])))
    assert all(row and fits(row, *problem) for row in rows)


@given(problems())
def test_no_example_would_have_fitted_in_an_earlier_row(problem):
    for earlier, later in combinations(pack(*problem), 2):
        assert not fits([*earlier, later[0]], *problem)


@given(st.lists(st.lists(st.integers(1, 99), max_size=4, unique=True), max_size=12), st.randoms())
def test_full_rows_that_were_cut_up_are_packed_nearly_as_tightly(cuts, rng):
    """Best fit decreasing needs at most 11/9 of the fewest rows, and four more (Johnson and others, 1974)."""
    ends = [[0, *sorted(row), 100] for row in cuts]
    costs = [(end - start,) for row in ends for start, end in zip(row, row[1:])]
    rng.shuffle(costs)
    assert len(cuts) <= len(pack(costs, [100])) <= 11 / 9 * len(cuts) + 4
