"""A search for shards takes no held-out data and loses no training data."""

import os

import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.finding import open_shards
from tests.support.commands import put


def found(folder, names, suffix, split=None):
    for name in names:
        put(folder / f"{name}.{suffix}", "")
    locations = open_shards(f"{folder}/**/*.{suffix}", Limits(), split=split).locations
    return {os.path.relpath(location, folder).removesuffix(f".{suffix}") for location in locations}


@pytest.mark.parametrize("suffix", ["tar", "jsonl"])
@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        ("train training latest contest", "testing evaluation eval dev val valid Test"),
        ("train-0000 cc3m-train-0001", "validation-0000 cc3m-val0"),
        ("train/cats train/test_tubes train/dog_training", "test/cats"),
        ("train/cats train/test_tubes train/test_tubes/0", ""),
        ("train2017/a/0", "val2017/a/0 my_test/0"),
        ("training_v2/train", "training_v2/test"),
        ("test/train test/extra", "test/val"),
        ("data/train-00000-of-00001", "data/restval-00000-of-00001 data/testA-00000-of-00001"),
        ("train_sft-00000-of-00001", "test_sft-00000-of-00001"),
        ("cats-00000-of-00001 dogs-00000-of-00001", ""),
        ("split=train/0", "split=test/0"),
    ],
)
def test_only_training_files_are_found(tmp_path, suffix, kept, held_out):
    assert found(tmp_path, f"{kept} {held_out}".split(), suffix) == set(kept.split())


@pytest.mark.parametrize(
    ("split", "names"),
    [("validation", "val dev"), ("val", "val"), ("test", "testing"), ("restval", "restval-00000-of-00001")],
)
def test_a_split_is_found_by_any_of_its_names(tmp_path, split, names):
    every = ["train", "val", "dev", "testing", "restval-00000-of-00001"]
    assert found(tmp_path, every, "tar", split) == set(names.split())


def test_folders_that_are_each_named_are_each_read(tmp_path):
    paths = [put(tmp_path / name / "0.tar", "") for name in ("train", "val")]
    assert open_shards([path.parent for path in paths], Limits()).locations == list(map(str, paths))


@pytest.mark.parametrize(("name", "advice"), [("a.csv.bz2", "pipe:bzip2"), ("a.jsonl.xz", "pipe:xz")])
def test_a_format_that_is_no_shard_is_named(tmp_path, name, advice):
    with pytest.raises(ConfigError, match=advice):
        open_shards(put(tmp_path / name, "x"), Limits())
