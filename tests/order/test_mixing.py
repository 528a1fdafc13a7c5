"""Sources get their shares, at every moment and not only in the long run."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flamingo_data.order.mixing import Credits, Schedule, mean_shares, peak_shares, shares_of, weight_at

whole_weights = st.lists(st.integers(1, 12), min_size=1, max_size=5)
places = st.integers(1, 12).flatmap(lambda lanes: st.tuples(st.integers(0, lanes - 1), st.just(lanes)))
schedules = st.dictionaries(st.integers(0, 50), st.floats(0.01, 100), min_size=1, max_size=4)


def parts_by_step(weights, steps):
    """For each source and step, its part of the mixture."""
    lines = np.array([np.interp(range(steps), *zip(*sorted(weight.items()))) for weight in weights])
    return lines / lines.sum(0)


@given(whole_weights, st.sampled_from([0.001, 0.25, 3, 1e6]))
def test_shares_do_not_depend_on_the_scale_of_the_weights(weights, scale):
    assert shares_of([weight * scale for weight in weights]) == shares_of(weights)


@given(st.lists(st.just(0) | st.floats(1e-12, 1e12), min_size=1, max_size=5).filter(any))
def test_shares_follow_the_weights_and_only_a_weight_of_zero_has_none(weights):
    shares = shares_of(weights)
    assert [*map(bool, shares)] == [*map(bool, weights)]
    assert np.divide(shares, sum(shares)) == pytest.approx(np.divide(weights, sum(weights)), abs=1e-7)


@given(schedules, st.integers(0, 60))
def test_a_weight_goes_in_a_line_between_its_points(schedule, step):
    assert weight_at(schedule, step) == pytest.approx(np.interp(step, *zip(*sorted(schedule.items()))))


@given(st.lists(schedules, min_size=1, max_size=3), st.integers(1, 60))
def test_peak_and_mean_shares_are_those_of_the_steps(weights, steps):
    assert peak_shares(weights) == pytest.approx(parts_by_step(weights, 60).max(1), abs=1e-7)
    assert mean_shares(weights, steps) == pytest.approx(parts_by_step(weights, steps).mean(1))


@given(whole_weights, places, st.integers(0, 10**12))
def test_any_period_of_a_schedule_has_exactly_the_weights_evenly_spread(weights, place, start):
    schedule, taken = Schedule(weights, *place), Counter()
    for turns in range(1, sum(weights) + 1):
        taken[schedule.source_at(start + turns)] += 1
        for source, weight in enumerate(weights):
            assert abs(taken[source] - turns * weight / sum(weights)) < len(weights)
    assert taken == dict(enumerate(weights))


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=40), st.integers(0, 10**12))
def test_a_schedule_has_the_turns_that_stored_states_count_on(weights, start):
    def released(turn):
        for source, share in enumerate(weights):
            before = turn * share // (rest := sum(weights[source:]))
            if (turn + 1) * share // rest > before:
                return source
            turn -= before
        return None

    schedule, turns = Schedule(weights, 0, 1), range(start, start + 700, 35)
    assert [*map(schedule.source_at, turns)] == [*map(released, turns)]


@given(whole_weights, places, st.lists(st.integers(1, 20), min_size=1, max_size=8))
def test_credits_keep_every_source_near_its_share_of_the_cost(weights, place, costs):
    credits, spent = Credits(weights, Credits.staggered(len(weights), *place)), np.zeros(len(weights))
    for turn in range(300):
        source = credits.source_at(turn)
        credits.charge(source, cost := costs[(turn + source) % len(costs)])
        spent[source] += cost
    assert np.abs(spent - spent.sum() * np.divide(weights, sum(weights))).max() <= len(weights) * (max(costs) + 1)


@given(st.integers(1, 30), st.lists(st.integers(-(10**12), 10**12), min_size=2, max_size=2))
def test_a_source_is_not_read_while_its_weight_is_zero_whatever_it_is_owed(start, owed):
    credits = Credits([{start: 0, start + 1: 1}, 1], owed)
    for step in range(start + 1):
        assert credits.source_at(step) == 1
        credits.charge(1, 1)


@given(st.lists(schedules, min_size=1, max_size=3), places, st.integers(0, 40))
def test_what_is_owed_is_all_that_credits_remember(weights, place, saved_at):
    def sources(credits, turns):
        for turn in turns:
            credits.charge(source := credits.source_at(turn // 2), 1 + turn % 3)
            yield source

    first = Credits(weights, Credits.staggered(len(weights), *place))
    list(sources(first, range(saved_at)))
    resumed, rest = Credits(weights, first.owed), range(saved_at, 60)
    assert list(sources(resumed, rest)) == list(sources(first, rest))
