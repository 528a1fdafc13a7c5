"""A shard is followed by its name through any changes of the list."""

from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from flamingo_data.order.renumbering import followed_by, renumbered, renumbering_of
from flamingo_data.order.slices import REMOVED
from tests.order.strategies import changed, new_numbers


@given(st.integers(1, 12), st.integers(1, 4), st.data())
def test_renumberings_in_a_row_lead_to_where_each_shard_is_now(shards, changes, data):
    first = names = list(range(shards))
    renumbering, unused = renumbering_of(first), count(shards)
    for _ in range(changes):
        before, names = names, data.draw(changed(names, unused))
        renumbering = followed_by(renumbering, new_numbers(before, names))
        assert [renumbered(renumbering, shard) for shard in first] == new_numbers(first, names)
        assert renumbered(renumbering, shards) == REMOVED


@given(st.integers(1, 2000), st.sets(st.integers(0, 2000), max_size=5))
def test_a_renumbering_grows_with_the_removals_and_not_with_the_shards(shards, removed):
    kept = count()
    assert (
        len(renumbering_of(REMOVED if shard in removed else next(kept) for shard in range(shards))) <= len(removed) + 1
    )
