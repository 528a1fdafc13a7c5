"""Code and commands that were written to the release's manual still work. Additions are allowed."""

import pytest

import flamingo_data
from flamingo_data import BadSample, Sample, Skip, errors, get_data
from tests.released import interface
from tests.released.data import recorded, tokenizer
from tests.released.streams import CAPTIONS, make_loader

RELEASED = recorded("interface")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# What leaving out one of the loader's keys means is checked in test_config_keys.py, and not how its default is spelled.
for keyword in RELEASED["names"]["Loader"]["parameters"]:
    keyword.pop("default", None)
# The record also holds names that the release's manual did not show. Nothing was promised about those.
UNDOCUMENTED = {
    "Sample": ["member"],
    "Task": ["mixed_with", "prepare_all"],
    "TextEmbedder": ["clean", "embed", "load", "settings", "tokenize"],
}
for owner, members in UNDOCUMENTED.items():
    for member in members:
        del RELEASED["names"][owner]["members"][member]
# The parser took any word, but only these made a loader.
RELEASED["data_args"]["--data_start_method"]["choices"] = ["fork", "spawn", "forkserver"]
CONTROLS = ["set_epoch", "batches_done", "state_dict", "load_state_dict", "stats", "close"]


@pytest.fixture(scope="module")
def names():
    return interface.names()


def assert_same_calls_work(now, then, where):
    by_name = {each["name"]: each for each in now}
    for place, old in enumerate(then):
        if old["kind"].startswith("VAR_"):
            assert old["kind"] in [each["kind"] for each in now], where
            continue
        assert old["name"] in by_name, where
        new = by_name.pop(old["name"])
        assert new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD"), where
        assert old["kind"] not in POSITIONAL or now.index(new) == place, where
        assert "default" not in old or new.get("default", "required") == old["default"], (where, old["name"])
    assert all("default" in new or new["kind"].startswith("VAR_") for new in by_name.values()), where


def assert_same_words_work(now, then):
    for name, old in then.items():
        assert name in now
        new = now[name]
        assert (name, new["default"], new["nargs"]) == (name, old["default"], old["nargs"])
        assert old["required"] or not new["required"], name
        assert new["choices"] is None or (old["choices"] and set(old["choices"]) <= set(new["choices"])), name
    assert not [name for name in now if name not in then and now[name]["required"]]


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name(names, name):
    now, then = names[name], RELEASED["names"][name]
    if name != "Sample":  # The manual showed only the samples that a loader makes.
        assert_same_calls_work(now["parameters"], then["parameters"], name)
    if "members" not in then:
        return
    assert set(then["bases"]) <= set(now["bases"])
    assert set(now["abstract"]) <= set(then["abstract"])
    assert now["fields"][: len(then["fields"])] == then["fields"]
    for member, old in then["members"].items():
        if "parameters" in old:
            assert_same_calls_work(now["members"][member]["parameters"], old["parameters"], f"{name}.{member}")
        else:
            assert now["members"][member] == old


def test_errors_are_the_same_classes_under_both_names():
    for name in "FlamingoDataError", "Skip", "BadSample":
        assert getattr(flamingo_data, name) is getattr(errors, name)


def test_attributes_of_instances(data):
    for skip in Skip("why", "how"), BadSample("why", "how"), errors.ShardError("why", "how", "0.tar"):
        assert (skip.reason, skip.detail) == ("why", "how")
    assert skip.shard == "0.tar"
    sample = Sample("key", {"txt": b"text"}, shard="0.tar")
    assert (sample.key, sample.shard, sample.training, sample.text()) == ("key", "0.tar", True, "text")
    with make_loader(data, CAPTIONS) as loader:
        assert loader.tokenizer is tokenizer()
        assert set(RELEASED["stats"]) <= set(loader.stats())


def test_what_get_data_returns(data):
    import webdataset

    class Args:
        laion_shards, batch_size_laion, train_num_samples_laion, workers = str(data / "captions/0.tar"), 4, 18, 2

    info = get_data(Args, None, tokenizer(), "image_text")
    assert isinstance(info, flamingo_data.DataInfo)
    assert isinstance(info.shared_epoch, flamingo_data.SharedEpoch)
    assert info.sampler is None
    with info.dataloader as loader:
        assert isinstance(loader, webdataset.WebLoader)
        assert (len(loader), loader.num_batches, loader.num_samples, loader.epoch) == (6, 6, 24, 0)
        assert all(hasattr(each, name) for each in (info, loader) for name in CONTROLS)


def test_the_flags_of_add_data_args():
    assert_same_words_work(interface.data_args(), RELEASED["data_args"])


def test_the_commands():
    now = interface.commands()
    for command, then in RELEASED["commands"].items():
        assert_same_words_work(now[command], then)
