"""A pass over any grid has every sample once."""

import math
from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from flamingo_data.order.blocks import BlockGrid, LaneBudget, SourceSize, choose_grid
from flamingo_data.order.shards import ShardGrid
from tests.order.strategies import block_grids, grids, keys, lane_counts, samples_of

shard_counts, pass_numbers = st.integers(1, 12), st.integers(0, 1000)
any_grid = st.tuples(shard_counts, lane_counts).flatmap(lambda sizes: grids(*sizes))
allowances = st.builds(LaneBudget, st.integers(1, 10**4), st.floats(1, 1e9), st.floats(0.001, 1), st.integers(1, 256))


@st.composite
def extents(draw):
    lengths = draw(st.lists(st.just(0) | st.integers(1, 10**10), min_size=1, max_size=12).filter(any))
    unseen, grain = draw(st.just(0) | st.integers(1, 10**5)), draw(st.just(1) | st.integers(1, 10**4))
    return SourceSize(
        len(lengths) + unseen, dict(enumerate(lengths)), draw(st.floats(1, 1e6)), draw(st.floats(1, 1e7)), grain
    )


def one_pass(grid, key, number):
    return [grid.slice_at(key, number, place) for place in range(len(grid))]


@given(any_grid, keys, pass_numbers, st.integers(0, 30))
def test_a_pass_has_every_sample_once(grid, key, number, size):
    found = Counter((part.shard, sample) for part in one_pass(grid, key, number) for sample in samples_of(part, size))
    assert found == Counter((shard, sample) for shard in range(grid.shards) for sample in range(size))


@given(any_grid, keys, pass_numbers)
def test_resampling_draws_the_slices_of_a_plain_pass(grid, key, number):
    assert set(one_pass(replace(grid, resampled=True), key, number)) <= set(one_pass(grid, key, number))


@given(st.sampled_from([BlockGrid([[10, 5]], 4, 100, 1000), ShardGrid(50, 4, 100, 1000)]), keys, pass_numbers)
def test_another_pass_or_key_has_another_order(grid, key, number):
    assert one_pass(grid, key, number + 1) != one_pass(grid, key, number) != one_pass(grid, key + "x", number)


@given(shard_counts, lane_counts, keys, pass_numbers)
def test_an_unshuffled_pass_keeps_the_order_of_the_shards(shards, lanes, key, number):
    found = [part.shard for part in one_pass(ShardGrid(shards, lanes, 100, 1000, shuffled=False), key, number)]
    assert found == sorted(found)


@given(shard_counts, st.integers(1, 300))
def test_whole_shards_give_every_lane_a_slice_in_a_pass(shards, lanes):
    assert len(ShardGrid(shards, lanes, 100, 1000)) >= lanes


@given(shard_counts.flatmap(block_grids), st.data())
def test_a_grid_over_some_shards_cuts_them_as_before(grid, data):
    chosen = data.draw(st.lists(st.integers(0, grid.shards - 1), min_size=1, unique=True))
    found = [part._replace(shard=chosen[part.shard]) for part in one_pass(grid.over(chosen), "", 0)]
    assert sorted(found) == sorted(part for part in one_pass(grid, "", 0) if part.shard in chosen)


@given(extents(), st.integers(1, 1024), allowances)
def test_a_chosen_grid_reads_every_shard_within_its_allowance(extent, lanes, budget):
    grid = choose_grid(extent, lanes, budget, False)
    assert grid.shards == extent.shards
    assert min(grid.slots, grid.window_samples, grid.window_bytes, *(parts for _, parts in grid.runs)) >= 1
    # A window may hold twice the usual block, and always holds a sample.
    assert grid.slots * (grid.window_samples - 1) <= 2 * budget.samples * (1 + 1e-9)
    assert grid.slots * (grid.window_bytes - 1) <= 2 * max(budget.bytes, extent.sample_bytes) * (1 + 1e-9)


@given(extents().filter(lambda extent: len(extent.lengths) == extent.shards), st.integers(1, 1024), allowances)
def test_shards_of_known_lengths_get_blocks_in_proportion_and_every_lane_gets_one(extent, lanes, budget):
    grid = choose_grid(extent, lanes, budget, False)
    assert len(grid) >= lanes
    for shard, length in extent.lengths.items():
        share = length / sum(extent.lengths.values())
        # Short shards are given a block beyond their share, which adds at most one for each shard.
        assert math.floor(share * (len(grid) - extent.shards)) <= grid.parts_of(shard) <= share * len(grid) + 1
