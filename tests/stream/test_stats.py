"""Every sample that was read is delivered or counted."""

import json
from pathlib import Path

import pytest

from flamingo_data import BadSample, FlamingoDataError, flatten_stats, sum_stats
from tests.support.streams import Numbers, number_loader, number_shards, take


@pytest.fixture
def shards(tmp_path):
    return number_shards(tmp_path, [40] * 4, is_bad=lambda n: n % 4 == 0)


@pytest.mark.parametrize("workers", [0, 3])
def test_statistics_describe_delivered_batches_and_not_prefetched_ones(workers, shards):
    loader = number_loader(shards, workers=workers, shuffle="shards")
    take(loader, 30)
    stats = json.loads(json.dumps(loader.stats()))
    assert (stats["batches"], stats["delivered"], stats["skipped"]) == (30, 120, {"bad": 40})
    assert stats["bytes_read"] == sum(4 - (n % 4 == 0) + n % 7 * 10 for n in range(160))
    assert stats["wait_seconds"] > 0
    for example in stats["skipped_examples"]["bad"]:
        assert int(example["key"]) % 4 == 0
        assert int(Path(example["shard"]).stem) == int(example["key"]) // 40


def test_statistics_sum_over_ranks_and_flatten_to_numbers(shards):
    loaders = [number_loader(shards, rank=rank, world_size=3, evaluate=True) for rank in range(3)]
    for loader in loaders:
        list(loader)
    flat = flatten_stats(sum_stats(loader.stats() for loader in loaders), prefix="data/")
    assert (flat["data/delivered"], flat["data/skipped/bad"]) == (120, 40)
    assert all(isinstance(value, (int, float)) for value in flat.values())


def test_bad_samples_are_logged_with_a_limit_and_filtered_ones_are_not(shards, caplog):
    class Broken(Numbers):
        def prepare(self, sample):
            return BadSample("broken", "on purpose") if int(sample.key) % 4 == 1 else super().prepare(sample)

    loader = number_loader(shards, task=Broken(), evaluate=True, workers=1, start_method="fork")
    list(loader)
    assert loader.stats()["skipped"] == {"bad": 40, "broken": 40}
    assert len(caplog.messages) == 5
    assert all("000.tar (broken): on purpose" in message for message in caplog.messages)


def test_a_missing_shard_is_counted_once_or_raised(shards, tmp_path, caplog):
    (tmp_path / "002.tar").unlink()
    loader = number_loader(shards)
    take(loader, 100)
    assert loader.stats()["shard_errors"] == {"missing": 1}
    assert [message for message in caplog.messages if "002.tar is missing" in message] == caplog.messages != []
    with pytest.raises(FlamingoDataError, match=r"002\.tar is missing"):
        list(number_loader(shards, on_shard_error="raise", workers=1))
