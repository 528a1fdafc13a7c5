"""Grids and changes of shards for hypothesis, and the samples that a slice stands for."""

from hypothesis import strategies as st

from flamingo_data.order.blocks import BlockGrid
from flamingo_data.order.shards import ShardGrid
from flamingo_data.order.slices import REMOVED

keys = st.text("abc/", max_size=3)
lane_counts = st.integers(1, 12)


@st.composite
def block_grids(draw, shards):
    return BlockGrid([[1, draw(st.integers(1, 4))] for _ in range(shards)], 4, 100, 1000)


def grids(shards, lanes):
    return block_grids(shards) | st.just(ShardGrid(shards, lanes, 100, 1000))


@st.composite
def changed(draw, names, unused):
    """Some of `names` and some new ones from the iterator `unused`, in any order."""
    kept = [name for name in names if draw(st.integers(0, 3)) < 3]
    return draw(st.permutations(kept + [next(unused) for _ in range(draw(st.integers(not kept, 2)))]))


def new_numbers(before, after):
    return [after.index(name) if name in after else REMOVED for name in before]


def samples_of(part, size):
    """The numbers of a slice's samples in a shard of `size`, as the fields of `ShardSlice` define them."""
    parts = part.parts or 1
    block = range(size * part.part // parts, size * (part.part + 1) // parts)
    return block[part.first : part.stop or None : part.stride]
