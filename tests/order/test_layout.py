"""Ranks share the lanes, and lanes share a batch, with nothing left over."""

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from flamingo_data.errors import ConfigError
from flamingo_data.order.layout import Layout

world_sizes, batch_sizes = st.integers(1, 16), st.integers(1, 48)


@given(world_sizes, batch_sizes, st.data())
def test_every_lane_has_one_rank_and_every_batch_is_full(world_size, batch_size, data):
    fitting = [world_size * own for own in range(1, batch_size + 1) if batch_size % own == 0]
    lanes = data.draw(st.sampled_from([None, *fitting]))
    layouts = [Layout.chosen(lanes, rank, world_size, batch_size) for rank in range(world_size)]
    assert sorted(lane for layout in layouts for lane in layout.own_lanes) == list(range(lanes or layouts[0].lanes))
    assert {len(layout.own_lanes) * layout.rows_per_lane for layout in layouts} == {batch_size}


@given(world_sizes, batch_sizes, st.integers(1, 64))
def test_lanes_that_do_not_fit_are_refused_with_all_that_do(world_size, batch_size, lanes):
    fitting = [count for count in range(world_size, 1000, world_size) if world_size * batch_size % count == 0]
    assume(lanes not in fitting)
    with pytest.raises(ConfigError) as refusal:
        Layout(lanes, 0, world_size, batch_size)
    assert [*map(int, re.findall(r"\d+", str(refusal.value).partition("Valid lanes")[2]))] == fitting
