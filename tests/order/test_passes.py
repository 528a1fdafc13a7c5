"""However far lanes have come, and however often their rest is dealt anew, a pass has every sample once."""

from collections import Counter, defaultdict
from itertools import count, takewhile

from hypothesis import given
from hypothesis import strategies as st

from flamingo_data.order.counted import CountedGrid
from flamingo_data.order.one_pass import OnePass
from flamingo_data.order.passes import DataOrder, Order
from flamingo_data.order.shards import ShardGrid
from flamingo_data.order.slices import REMOVED
from tests.order.strategies import changed, grids, keys, lane_counts, new_numbers, samples_of

SHARD_SAMPLES = 13


def slices(order, lane):
    return takewhile(bool, (order.slice_at(lane, index) for index in count()))


def read_some(order, rng, samples):
    """Moves each lane by chance, and leaves some of its slices open. Returns the cursors, and what was read."""
    cursors, read = [], []
    for lane in range(order.lanes):
        cursor = [0]
        for index, part in zip(range(rng.randrange(6)), slices(order, lane)):
            cursor[0] += 1
            if part.shard != REMOVED:
                own = samples(part)
                taken = rng.randint(part.taken, len(own)) if rng.random() < 0.4 else None
                cursor += [] if taken is None else [index, 0, taken, len(own)]
                read += [(part, sample) for sample in own[part.taken : taken]]
        cursors.append(cursor)
    return cursors, read


def samples_in_a_shard(part):
    return samples_of(part, SHARD_SAMPLES)


@given(keys, st.integers(1, 5), lane_counts, st.integers(0, 4), st.randoms(use_true_random=True), st.data())
def test_endless_passes_lose_and_repeat_nothing_through_changes(key, shards, lanes, changes, rng, data):
    names, unused = list(range(shards)), count(shards)
    order, first_names = Order(key, lanes, data.draw(grids(shards, lanes))), names
    found, visits = defaultdict(Counter), defaultdict(set)

    def note(part, sample):
        found[names[part.shard], part.pass_number][sample] += 1
        visits[part.visit].add((names[part.shard], part.pass_number, part.part, part.first))

    for _ in range(changes):
        cursors, read = read_some(order, rng, samples_in_a_shard)
        for part, sample in read:
            note(part, sample)
        before, names, lanes = names, data.draw(changed(names, unused)), data.draw(lane_counts)
        grid = data.draw(grids(len(names), lanes))
        order = order.resharded(cursors, grid, new_numbers(before, names), lanes, range(lanes))
    last = order.first_pass + 1
    for lane in range(lanes):
        for part in takewhile(lambda part: part.pass_number <= last, slices(order, lane)):
            for sample in samples_in_a_shard(part)[part.taken :] if part.shard != REMOVED else ():
                note(part, sample)

    for name in names:
        joined = 0 if name in first_names else min(number for shard, number in found if shard == name)
        assert all(found[name, number] == Counter(range(SHARD_SAMPLES)) for number in range(joined, last + 1))
    assert all(max(samples.values()) == 1 for samples in found.values())
    assert all(len(parts) == 1 for parts in visits.values()), "two slices would share their random choices"


@given(keys, lane_counts, lane_counts, st.randoms(use_true_random=True), st.data())
def test_a_rank_that_deals_only_its_own_lanes_agrees_with_the_others(key, lanes, new_lanes, rng, data):
    order = Order(key, lanes, data.draw(grids(3, lanes)))
    change = read_some(order, rng, samples_in_a_shard)[0], data.draw(grids(3, new_lanes)), [2, REMOVED, 0], new_lanes
    lane = rng.randrange(new_lanes)
    whole, own = (order.resharded(*change, known) for known in (range(new_lanes), range(lane, lane + 1)))
    assert all(own.slice_at(lane, index) == whole.slice_at(lane, index) for index in range(30))


@given(st.integers(1, 12), lane_counts)
def test_an_evaluation_pass_has_every_sample_once_and_ends(shards, lanes):
    order = DataOrder("", lanes, ShardGrid(shards, lanes, 100, 1000, shuffled=False))
    found = [(part.shard, n) for lane in range(lanes) for part in slices(order, lane) for n in samples_in_a_shard(part)]
    assert sorted(found) == [(shard, sample) for shard in range(shards) for sample in range(SHARD_SAMPLES)]


@given(keys, st.integers(0, 50), st.integers(0, 200))
def test_a_window_is_permuted(key, offset, size):
    order = Order(key, 1, ShardGrid(1, 1, 100, 1000))
    assert sorted(order.shuffle(order.slice_at(0, 0), offset, size)) == list(range(size))


shard_counts = st.lists(st.integers(0, 9), min_size=1, max_size=3)


def counted(counts):
    return CountedGrid(counts, 4, 100, 1000, True)


def counted_samples(order):
    return lambda part: range(order.grid.counts[part.shard][part.part])[part.first : part.stop or None]


@given(keys, st.lists(shard_counts, min_size=1, max_size=5), lane_counts)
def test_a_whole_pass_levels_its_lanes_and_reads_even_an_empty_block(key, counts, lanes):
    order = OnePass(key, lanes, counted(counts))
    by_lane = [list(slices(order, lane)) for lane in range(lanes)]
    sizes = [sum(len(counted_samples(order)(part)) for part in parts) for parts in by_lane]
    assert max(sizes) - min(sizes) <= 1
    blocks = {(shard, block) for shard, own in enumerate(counts) for block in range(len(own))}
    assert {(part.shard, part.part) for parts in by_lane for part in parts} == blocks


@given(keys, st.integers(1, 4), lane_counts, st.integers(0, 4), st.randoms(use_true_random=True), st.data())
def test_a_whole_pass_loses_and_repeats_nothing_through_changes(key, shards, lanes, changes, rng, data):
    counts, found = defaultdict(lambda: data.draw(shard_counts)), Counter()
    names, unused = list(range(shards)), count(shards)
    order = OnePass(key, lanes, counted([counts[name] for name in names]))
    for _ in range(changes):
        cursors, read = read_some(order, rng, counted_samples(order))
        found.update((names[part.shard], part.part, sample) for part, sample in read)
        before, names, lanes = names, data.draw(changed(names, unused)), data.draw(lane_counts)
        grid = counted([counts[name] for name in names])
        order = order.resharded(cursors, grid, new_numbers(before, names), lanes, range(lanes))
    for part in (part for lane in range(lanes) for part in slices(order, lane)):
        found.update((names[part.shard], part.part, sample) for sample in counted_samples(order)(part)[part.taken :])
    wanted = {(name, block, n) for name in names for block, size in enumerate(counts[name]) for n in range(size)}
    assert wanted <= set(found)
    assert set(found.values()) <= {1}
