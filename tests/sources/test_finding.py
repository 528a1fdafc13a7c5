import json
import os

import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.config.sources import TarSourceConfig
from flamingo_data.errors import ConfigError
from flamingo_data.sources.finding import open_shards
from flamingo_data.stores.streams import ReadContext
from tests.support.commands import put
from tests.support.servers import Server, files

INFO = {
    "splits": {
        "train": {"filenames": ["a.tar", "c.tar"], "shard_lengths": [5, 7], "num_samples": 12},
        "validation": {"filenames": ["b.tar"], "num_samples": 3},
    }
}


def names(spec, **options):
    return [os.path.basename(location) for location in open_shards(spec, Limits(), **options).locations]


def touch(folder, *names):
    for name in names:
        put(folder / name, "")
    return folder


@pytest.fixture
def timm(tmp_path):
    put(tmp_path / "_info.json", json.dumps(INFO))
    return touch(tmp_path, "a.tar", "b.tar", "c.tar")


@pytest.fixture
def web(tmp_path):
    server = Server(files(tmp_path))
    yield server.url
    server.stop()


def test_validation_shards_stay_out_unless_they_are_asked_for(timm, web):
    for spec in timm, f"{timm}/*.tar", timm / "_info.json", f"{web}/", f"{web}/_info.json":
        assert names(spec) == ["a.tar", "c.tar"]
        assert names(spec, split="validation") == ["b.tar"]
        assert open_shards(spec, Limits()).count_samples(ReadContext()) == 12
        assert open_shards(spec, Limits(), split="validation").count_samples(ReadContext()) == 3
        with pytest.raises(ConfigError, match="validation"):
            names(spec, split="val")
    assert names(f"{timm}/b*.tar") == ["b.tar"]
    assert names(f"{timm}/{{a,b}}.tar", split="train") == ["a.tar"]


@pytest.mark.parametrize("form", ["{}-00000-of-00001.jsonl", "{}/0.jsonl", "wiki_{}.jsonl"])
def test_the_hub_s_names_tell_the_splits(tmp_path, form):
    touch(tmp_path, *map(form.format, ["train", "test"]))
    for split in None, "test":
        found = open_shards(f"{tmp_path}/**/*.jsonl", Limits(), split=split).locations
        assert found == [str(tmp_path / form.format(split or "train"))]


def test_a_file_of_no_split_is_left_out_only_when_a_split_is_named(tmp_path):
    touch(tmp_path, "train.jsonl", "test.jsonl", "latest.jsonl")
    assert names(tmp_path) == ["latest.jsonl", "train.jsonl"]
    assert names(tmp_path, split="train") == ["train.jsonl"]


@pytest.mark.parametrize("other", ["chats.jsonl", "web.jsonl"])
def test_a_test_split_beside_files_of_no_split_is_refused(tmp_path, other):
    touch(tmp_path, "test.jsonl", other)
    with pytest.raises(ConfigError, match="no split 'train'"):
        names(tmp_path)


def test_a_folder_gives_tars_before_tables(tmp_path):
    assert names(touch(tmp_path, "0.jsonl.gz", "README.md", "0_stats.json")) == ["0.jsonl.gz"]
    assert names(touch(tmp_path, "0.tar.zst", "0.parquet")) == ["0.tar.zst"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("shards.txt", "\ufeff# Chosen by hand\r\nb.tar\r\n\r\n  sub\\{0..1}.tar\r\n"),
        ("shards.txt", "b.tar\nsub/{0..1}.tar".encode("utf-16")),
        ("shards.json", '[\n "b.tar", "sub/0.tar", "sub/1.tar"]'),
    ],
)
def test_a_list_names_shards_beside_itself(tmp_path, web, name, content):
    put(tmp_path / name, content)
    for root in tmp_path, web:
        found = open_shards(f"{root}/{name}", Limits()).locations
        assert found == [f"{root}/{each}" for each in ("b.tar", "sub/0.tar", "sub/1.tar")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "missing or empty"),
        ("Once upon a time", "list of shards"),
        ("pipe:cat a.tar", "command"),
        ("a.tar\nb.jsonl", "different formats"),
    ],
)
def test_a_wrong_list_is_refused(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        names(put(tmp_path / "shards.txt", content))


def test_a_web_folder_without_info_cannot_be_listed(web):
    with pytest.raises(ConfigError, match="cannot be listed"):
        names(f"{web}/")


def test_keys_that_could_have_no_effect_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="no split 'train'"):
        names(touch(tmp_path, "0.tar"), split="train")
    with pytest.raises(ConfigError, match="media_root"):
        TarSourceConfig(shards=tmp_path, media_root=tmp_path / "media.zip").open(Limits(), None)
