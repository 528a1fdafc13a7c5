import base64
import io
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor
from transformers import AutoTokenizer

from flamingo_data import Loader, get_dataset_size
from flamingo_data.errors import ConfigError
from flamingo_data.tools.demo import write_demo_data
from flamingo_data.tools.demo.scenes import COLOURS
from tests.support.commands import put, read_samples, refusal, run, run_json


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return write_demo_data(tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="module")
def kept(demo):
    """The result of the command, run into a folder that holds the data already."""
    return run_json("demo", "--output", Path(demo.laion).parent)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def colour_of(pixels):
    """The shapes' colour that covers most of an (H, W, 3) picture."""
    return max(COLOURS, key=lambda name: (np.abs(pixels - ImageColor.getrgb(COLOURS[name])).max(-1) < 12).sum())


def test_it_streams_both_kinds_and_counts_the_spoilt_samples(demo, kept):
    laion, mmc4 = kept["laion"], kept["mmc4"]
    assert kept["paths"] == demo._asdict()
    assert (laion["images"], laion["samples"]) == ([32, 3, 224, 224], 1024)
    assert (mmc4["images"], mmc4["input_ids"], mmc4["samples"]) == ([12, 6, 3, 224, 224], [12, 256], 384)
    assert re.fullmatch(r"<image>A [a-z ]+\.<\|endofchunk\|><\|endoftext\|>", laion["sample"])
    assert mmc4["sample"].count("<image>") == mmc4["sample"].count("<|endofchunk|>") > 1
    assert set(laion["skipped"]) == {"corrupt_image", "empty_caption", "no_caption", "no_image"}
    assert set(mmc4["skipped"]) == {"low_similarity", "malformed_json", "no_images", "single_image_dropped"}


@pytest.mark.slow
def test_under_spawn_it_shows_the_same_and_leaves_nothing_behind(kept, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("RANK", "5")  # As in a shell inside a cluster's job.
    monkeypatch.setenv("WORLD_SIZE", "8")
    result = run("demo", "--start-method", "spawn")

    assert (result.status, result.err, caplog.text) == (0, "", "")
    assert "images (32, 3, 224, 224)" in result.out
    assert len(re.findall(r"[1-9][\d,]* samples/s", result.out)) == 2
    for stream in kept["laion"], kept["mmc4"]:
        assert "".join(stream["sample"].split()) in "".join(result.out.split())
        assert all(f"{count} {reason}" in result.out for reason, count in stream["skipped"].items())
    assert not list(tmp_path.rglob("*.tar"))


def test_the_data_is_the_same_each_time_and_a_rerun_adds_what_is_missing(demo, tmp_path):
    original = files(Path(demo.laion).parent)
    for name in list(original)[::2]:
        put(tmp_path / name, original[name])
    others = {"notes.txt": b"mine", "laion/.DS_Store": b"\0"}
    for name, data in others.items():
        put(tmp_path / name, data)
    write_demo_data(tmp_path)
    assert files(tmp_path) == {**original, **others}


def test_the_shards_are_whole_and_their_sizes_are_recorded(demo):
    assert (get_dataset_size(demo.laion), get_dataset_size(demo.mmc4)) == ((256, 4), (96, 4))
    assert [run_json("validate", folder)["samples"] for folder in (demo.laion, demo.mmc4)] == [256, 96]


@pytest.mark.parametrize(("kind", "task", "samples"), [("laion", "caption", 252), ("mmc4", "mmc4", 92)])
def test_each_picture_has_the_colour_and_the_light_that_its_text_says(demo, kind, task, samples):
    options = {"batch_size": 16, "evaluate": True, "workers": 0, "uint8_images": True, "image_processor": {"size": 64}}
    loader = Loader(sources=getattr(demo, kind), task=task, tokenizer=demo.tokenizer, **options)
    for batch in loader:
        for images, count, ids in zip(batch["images"], batch["num_images"], batch["input_ids"]):
            chunks = loader.tokenizer.decode(ids).split("<image>")[1:]
            assert len(chunks) == count
            for image, chunk in zip(images, chunks):
                pixels = image.permute(1, 2, 0).numpy().astype(int)
                assert f" {colour_of(pixels)} " in chunk
                assert (np.median(pixels[0]) < 80) == ("at night" in chunk)
    assert loader.stats()["delivered"] == samples


def test_no_document_image_is_small_enough_to_be_ignored(demo):
    texts = (members["json"] for members in read_samples(Path(demo.mmc4)).values())
    entries = [entry for text in texts if text.endswith(b"}") for entry in json.loads(text)["image_info"]]
    images = [base64.b64decode(entry["image_base64"]) for entry in entries if "image_base64" in entry]
    assert min(map(len, images)) > 11_000
    assert {Image.open(io.BytesIO(image)).format for image in images} == {"JPEG"}


def test_the_tokenizer_has_the_markers_and_spells_any_text(demo):
    tokenizer = AutoTokenizer.from_pretrained(demo.tokenizer)
    pieces = ["<image>", "A", " red", " star", ".", "<|endofchunk|>", tokenizer.eos_token, tokenizer.pad_token]
    assert [tokenizer.decode([token]) for token in tokenizer("".join(pieces))["input_ids"]] == pieces
    assert tokenizer.pad_token_id != tokenizer.eos_token_id
    text = "Unseen words , 猫 and 🙂\n"
    assert tokenizer.decode(tokenizer(text)["input_ids"]) == text


@pytest.mark.parametrize("name", ["laion/00000.tar", "mmc4/mine.tar", "tokenizer/tokenizer.json", "mmc4"])
def test_other_data_is_never_replaced_or_added_to(tmp_path, monkeypatch, name):
    monkeypatch.setattr("flamingo_data.tools.demo.samples.SHARDS", 1)  # Drawing the others would add nothing.
    put(tmp_path / name, "mine")
    assert "another folder" in refusal("demo", "--output", tmp_path)
    assert files(tmp_path) == {name: b"mine"}


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="local folder"):
        write_demo_data("s3://bucket/demo")
