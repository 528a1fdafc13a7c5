"""A state folder belongs to one run."""

import pytest

from flamingo_data.errors import StateError
from tests.support.streams import number_loader, number_shards, take


@pytest.fixture
def make(tmp_path):
    shards = number_shards(tmp_path, [50, 50])
    return lambda **keys: number_loader(shards, **{"state_dir": tmp_path / "states", **keys})


@pytest.mark.parametrize("keys", [{"batches_per_epoch": 9}, {"seed": 1}, {"batch_size": 8}], ids=str)
@pytest.mark.parametrize("begin_together", [False, True])
def test_another_loader_is_refused_before_it_overwrites_a_state(make, keys, begin_together):
    first, other = make(), make(**keys)
    take(other, int(begin_together)), list(first)
    with pytest.raises(StateError, match=r"another loader.*folder of its own"):
        list(other) if begin_together else next(iter(other))
    (resumed := make()).set_epoch(1)
    assert list(resumed) == take(make(state_dir=None), 10)[5:]


def test_the_same_run_may_start_over_and_a_resumed_one_may_change(make):
    assert take(make(), 10) == take(make(), 10)
    (longer := make(batches_per_epoch=7)).set_epoch(1)
    list(longer)
    (resumed := make()).set_epoch(2)
    assert list(resumed) == take(make(state_dir=None), 17)[12:]
