"""Every released key is still accepted, and leaving it out still means its released default.

Each group in config_keys.json has the keys that it `needs`, its `defaults`, and `others`: further valid settings.
"""

import json
import shutil
import tarfile
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from flamingo_data import Loader, Sample, get_data
from flamingo_data.cli import main
from tests.released.data import FIXTURES, recorded, tokenizer
from tests.released.streams import describe

KEYS = recorded("config_keys")


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    """What the relative paths in config_keys.json name."""
    folder = shutil.copytree(data, tmp_path_factory.mktemp("keys") / "data")
    shutil.copytree(FIXTURES.parent / "features_v1", folder / "features")
    tokenizer().save_pretrained(folder / "tokenizer")
    (folder / "loose").mkdir()
    with tarfile.open(folder / "clips/0.tar") as tar:
        (folder / "loose/v000.mkv").write_bytes(tar.extractfile("v000.mkv").read())
    Image.new("RGB", (8, 8)).save(folder / "loose/page.0.png")
    (folder / "loose/page.json").write_text(json.dumps({"texts": ["a cat"], "matched_text_indices": [0]}))
    with tarfile.open(folder / "pages.tar", "w") as tar:
        for name in "page.0.png", "page.json":
            tar.add(folder / "loose" / name, name)
    (folder / "t5").mkdir()
    (folder / "loose/clips.csv").write_text("file,captions\n" + "v000.mkv,a cat\n" * 300)
    meta = folder / "captions/.nv-meta"
    meta.mkdir()
    kind = {"__module__": "megatron.energon", "__class__": "CaptioningSample"}
    fields = {"image": "png", "caption": "txt"}
    (meta / "dataset.yaml").write_text(json.dumps({"sample_type": kind, "field_map": fields}))
    (meta / "split.yaml").write_text(json.dumps({"split_parts": {"train": ["0.tar"], "val": ["1.tar"]}}))
    return folder


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def config(group, settings):
    """The group's config, with `settings` in the mapping that it is about."""
    keys = place = json.loads(json.dumps(group["needs"]))
    for step in group["at"]:
        place = place[step]
    place.update(settings)
    return keys


def make(keys):
    if dataset_type := keys.pop("get_data", None):
        return get_data(SimpleNamespace(**{"workers": 0, **keys}), None, tokenizer(), dataset_type).dataloader
    shared = {"tokenizer": tokenizer(), "batch_size": 1, "batches_per_epoch": 2, "workers": 0}
    return Loader.from_config({**shared, **keys})


def behaviour(keys):
    with make(keys) as loader:
        batch = next(iter(loader))
        # A digest forgives rounding, and would forgive another mean or filter too.
        pixels = batch["images"].sum().item() if isinstance(batch, dict) and "images" in batch else None
        return describe(batch), pixels, loader.state_dict()


@pytest.mark.parametrize("name", KEYS["loader"])
def test_a_loaders_keys(name):
    group = KEYS["loader"][name]
    if extra := group.get("imports"):
        pytest.importorskip(extra)
    assert behaviour(config(group, {})) == behaviour(config(group, group["defaults"]))
    for settings in group["others"]:
        make(config(group, settings)).close()


def test_the_default_limits():
    limits, then = Sample("key", {}).limits, KEYS["loader"]["limits"]["defaults"]
    assert {name: getattr(limits, name) for name in then} == then


def prepare(keys, *options):
    with open("prepare.yaml", "w") as file:
        json.dump(keys, file)
    return main(["prepare", "prepare.yaml", *options])


def shrink(pixels, by=64):
    return pixels[..., ::by, ::by]


@pytest.mark.parametrize("name", KEYS["prepare"])
def test_the_keys_of_prepare(name, capsys):
    pytest.importorskip("av")
    group = KEYS["prepare"][name]
    for settings in group["defaults"], *group["others"]:
        # The want of an output folder is noticed after the keys are checked, and before a model is loaded.
        assert prepare(config(group, settings)) == 2
        assert "pass --output-dir" in capsys.readouterr().err


def test_the_defaults_of_prepare():
    """A second run into one folder is refused if its settings differ from the first's."""
    pytest.importorskip("av")
    from transformers import T5Config, T5EncoderModel

    with torch.random.fork_rng([]):
        model = T5EncoderModel(T5Config(vocab_size=len(tokenizer()), d_model=4, d_kv=2, d_ff=4, num_layers=1))
    model.save_pretrained("t5")
    tokenizer().save_pretrained("t5")
    groups = [KEYS["prepare"][name] for name in ("top", "clips", "text_encoder", "callable")]
    assert prepare({**groups[0]["needs"], "output_dir": "prepared"}) == 0
    for group in groups:
        assert prepare(config(group, group["defaults"]), "--output-dir", "prepared") == 0
    assert prepare(config(groups[0], {"seed": 1}), "--output-dir", "prepared") == 2
