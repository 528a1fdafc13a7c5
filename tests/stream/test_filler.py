import pytest

from tests.support.streams import number_loader, number_shards


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("skipped", [1, 2])
def test_after_skip_a_rank_whose_data_has_ended_gets_whole_batches_of_filler(tmp_path, rank, skipped):
    keys = {"epoch_mode": "pass", "batches_per_epoch": None, "rank": rank, "world_size": 2, "lanes": 2}
    shards = number_shards(tmp_path, [17])
    straight, skipping = number_loader(shards, **keys), number_loader(shards, **keys)
    skipping.skip(skipped)
    assert [(len(batch), skipping.filler) for batch in skipping] == [(4, straight.filler) for _ in straight][skipped:]
