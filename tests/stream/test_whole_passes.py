"""Epochs that are one pass, and evaluation with equal steps."""

import random

import numpy as np
import pytest

from flamingo_data import Task
from flamingo_data.errors import ConfigError
from tests.state.test_changes import Bucketed, Named, Packed, ranks_of, write_source
from tests.support.streams import number_loader, number_shards, take


def epoch_of(loader):
    """Each batch's real examples."""
    return [[each for each, is_filler in zip(batch, loader.filler) if not is_filler] for batch in loader]


def texts(epochs):
    return sorted(text for batches in epochs for batch in batches for text, _ in batch)


@pytest.mark.parametrize("seed", range(12))
def test_a_pass_has_every_sample_once_in_equal_steps_and_resumes(seed, tmp_path):
    draw = random.Random(seed)
    data = [write_source(tmp_path / name, [draw.randint(1, 50) for _ in range(draw.randint(1, 4))]) for name in "ab"]
    data, drops = data[: 1 + seed % 2], draw.choice([0, 0, 3])
    prefix = "pipe:cat " if seed % 5 == 4 else ""
    keys = {
        "sources": [{"shards": [prefix + shard for shard in shards]} for shards in data],
        "task": Named(drops),
        "batch_size": draw.randint(1, 6),
        "world_size": draw.randint(1, 4),
        "window_samples": draw.choice([3, 5000]),
        **({"evaluate": True, "equal_steps": True} if seed % 3 == 2 else {"epoch_mode": "pass"}),
    }
    every = [text for shards in data for own in shards.values() for text in own if not drops or int(text[1:]) % drops]
    loaders = ranks_of(keys)
    first, second = ([epoch_of(loader) for loader in loaders] for _ in range(2))
    assert texts(first) == texts(second) == sorted(every)
    assert len({len(batches) for batches in first + second}) == 1 or keys["world_size"] == 1
    assert len(first[0]) == len(loaders[0]) or (keys["world_size"] == 1 and len(first[0]) < len(loaders[0]))
    assert (first == second) == ("evaluate" in keys)
    filler = sum(loader.stats()["filler_rows"] for loader in loaders)
    assert filler == sum(map(len, first + second)) * keys["batch_size"] - 2 * len(every)

    for stop in {draw.randrange(len(first[0])), len(first[0]) - 1}:
        stopped = ranks_of(keys)
        for loader in stopped:
            loader.skip(stop)
        resumed = ranks_of(keys, [loader.state_dict() for loader in stopped], on_change="raise")
        assert [epoch_of(loader) for loader in resumed] == [batches[stop:] for batches in first]
        assert [epoch_of(loader) for loader in resumed] == second


def test_the_length_of_a_pass_is_the_samples_over_the_global_batch(tmp_path):
    shards = number_shards(tmp_path, [3, 170, 41])
    assert len(number_loader(shards, epoch_mode="pass", batches_per_epoch=None, rank=1, world_size=3)) == 18


@pytest.mark.parametrize(
    "keys", [{"task": Packed(), "packing": {"max_tokens": 7}, "batch_size": 2}, {"task": Bucketed()}]
)
def test_a_regrouped_pass_ends_with_its_data_and_needs_ranks_to_agree(keys, tmp_path):
    data = write_source(tmp_path / "a", [31, 12])
    keys = {**keys, "sources": list(data), "epoch_mode": "pass", "world_size": 1}
    [loader] = ranks_of(keys, workers=1)
    seen = []
    for _ in loader:
        seen += [each["key"] for each in loader.trace() if "filler" not in each]
    assert (len(set(seen)), loader.stats()["delivered"]) == (43, 43)
    with pytest.raises(TypeError, match="no length"):
        len(loader)
    with pytest.raises(ConfigError, match=r"torch\.distributed"):
        list(ranks_of(keys, world_size=2)[0])


def test_a_pass_goes_on_with_other_ranks_and_shards(tmp_path):
    data = write_source(tmp_path / "a", [30, 25, 40, 9])
    keys = {"task": Named(), "epoch_mode": "pass", "batch_size": 2}
    loaders = ranks_of(keys, sources=list(data)[:3], world_size=3)
    before = [take(loader, 4) for loader in loaders]
    [changed] = ranks_of(keys, [loader.state_dict() for loader in loaders], sources=list(data), world_size=1)
    every = sorted(text for own in data.values() for text in own)
    assert texts([*before, epoch_of(changed)]) == texts([epoch_of(changed)]) == every


class Labelled(Task):
    def prepare(self, sample):
        return {"labels": np.full(3, int(sample.key))}


@pytest.mark.parametrize("workers", [0, 1])
def test_filler_has_no_labels(workers, tmp_path):
    shards = number_shards(tmp_path, [5, 1])
    keys = {"task": Labelled(), "evaluate": True, "equal_steps": True, "batch_size": 2, "workers": workers}
    ranks = [
        [batch["labels"][:, 0].tolist() for batch in number_loader(shards, rank=n, world_size=2, **keys)]
        for n in (0, 1)
    ]
    assert ranks == [[[0, 1], [2, 3], [4, -100]], [[5, -100], [-100, -100], [-100, -100]]]


@pytest.mark.parametrize("keys", [{"batches_per_epoch": 3}, {"resampled": True, "batches_per_epoch": None}])
def test_keys_that_a_pass_cannot_honour_are_refused(keys, tmp_path):
    with pytest.raises(ConfigError, match=f"{next(iter(keys))} cannot be honoured"):
        number_loader(number_shards(tmp_path, [4]), epoch_mode="pass", **keys)
