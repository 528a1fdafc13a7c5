"""The commands, recipes and script that go with a processor."""

import base64
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from PIL import Image

from flamingo_data import Loader, step_loss
from tests.formats.processor.test_families import CHATS, assert_same, own_batch
from tests.support.commands import run
from tests.support.shards import encode
from tests.support.vlms import IMAGE, members, message, model_of, processor_of, shard_of

pytest.importorskip("transformers", minversion="5")

ROOT = Path(__file__).parents[3]
COLOURS = [(240, 130, 20), (20, 130, 240), (30, 200, 30)]


@pytest.fixture
def config(tmp_path):
    def write(name, **keys):
        images = [Image.new("RGB", (64, 64), colour) for colour in COLOURS]
        chats = [[message("user", *[IMAGE] * count, "What?"), message("assistant", "Walls.")] for count in (2, 1)]
        samples = members({"messages": chats[0]}, images[:2]), members({"messages": chats[1]}, images[2:])
        processor_of(name).save_pretrained(tmp_path / name)
        keys |= {"sources": shard_of(tmp_path, *samples), "processor": str(tmp_path / name), "evaluate": True}
        (tmp_path / "c.yaml").write_text(yaml.dump({**keys, "task": "conversation", "batch_size": 2}))
        return str(tmp_path / "c.yaml")

    return write


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "packing", "labels"),
    [
        ("gemma3", False, ["× 4"] * 3),
        ("qwen2", True, ["× 16"] * 3),
        ("onevision", False, ["× 5", "× 5", "× 24"]),
        ("idefics3", False, ["62 tokens"] * 3),
        ("next", True, ["× 24"] * 3),
    ],
)
def test_a_preview_shows_each_image_with_its_tokens(config, tmp_path, name, packing, labels):
    run("preview", config(name, packing=packing), "--output", str(tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text("utf-8")
    assert re.findall(r"(× \d+|\d+ tokens)</span></figcaption>", page) == labels
    assert re.findall(r'class="key"[^>]*>(\d)<', page) == ["0", "1"]
    shown = [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)', page)]
    means = np.array([np.mean(image, (0, 1)) for image in shown])
    assert means == pytest.approx(np.array([] if name == "next" else COLOURS), abs=3)


@pytest.mark.slow
def test_a_deep_validation_reports_the_tokens_of_images(config):
    said = run("validate", config("qwen2", packing=True), "--deep", "--json").out
    assert re.search(r'"tokens_per_image": {[^}]*: 18\b', said)


@pytest.mark.slow
def test_the_manuals_packed_call_for_llava_gives_the_unpacked_loss(tmp_path):
    processor = processor_of("llava")
    shard = shard_of(tmp_path, *(members({"messages": chat}, images) for chat, images in CHATS))
    task = {"type": "conversation", "max_tokens": 700, "placeholder": {"tokens": "<image>", "patch_size": 16}}
    keys = {"tokenizer": processor.tokenizer, "image_processor": processor.image_processor, "evaluate": True}
    [call] = re.findall(r"```py\n(.*?)```", (ROOT / "docs/reference/llava.md").read_text("utf-8"), re.DOTALL)
    losses = []
    for packing in (False, True):
        [batch] = Loader(sources=shard, task=task, packing=packing, batch_size=4, workers=0, **keys)
        names = {"torch": torch, "step_loss": step_loss, "batch": batch, "model": model_of("llava")}
        exec(call, names)
        losses.append(names["loss"].item())
    assert len(batch["input_ids"]) < 4
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize(("recipe", "name"), [("smolvlm", "idefics3"), ("qwen-vl", "qwen2.5")])
def test_a_recipe_packs_chats_from_parquet(tmp_path, recipe, name):
    image = {"bytes": encode(CHATS[2][1][0]), "path": None}
    rows = [{"images": [image] * count, "texts": [{"user": "What?", "assistant": "Noise."}]} for count in (0, 1, 2)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    keys = {"sources": str(tmp_path / "a.parquet"), "processor": processor_of(name), "evaluate": True, "workers": 0}
    loader = Loader.from_config(ROOT / "configs" / f"{recipe}.yaml", **keys)
    [batch] = loader
    assert len(loader.trace()) == 3
    assert processor_of(name).decode(batch["labels"][batch["labels"] >= 0]) == "Noise.<|done|>" * 3


@pytest.mark.models
def test_the_real_smolvlm_is_fused_and_agrees(tmp_path, caplog):
    caplog.set_level("INFO", "flamingo_data")
    shard = shard_of(tmp_path, *(members({"messages": chat}, images) for chat, images in CHATS))
    loader = Loader.from_config(
        ROOT / "configs" / "smolvlm.yaml", sources=shard, packing=False, evaluate=True, workers=0
    )
    [batch] = loader
    assert "runs on the fused path" in caplog.text
    assert_same(batch, own_batch(loader.processor, CHATS), loader.processor)
    assert (
        loader.tokenizer.decode([label for label in batch["labels"][2] if label >= 0]) == " A page.<end_of_utterance>"
    )


@pytest.mark.slow
def test_the_script_lowers_the_loss(tmp_path):
    for part in (processor_of("idefics3"), model_of("idefics3")):
        part.save_pretrained(tmp_path)
    options = ["--model", tmp_path, "--longest-edge=64", "--max-tokens=256", "--learning-rate=0.01"]
    said = subprocess.check_output([sys.executable, ROOT / "scripts" / "finetune_smolvlm.py", *options], text=True)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", said).groups())
    assert after < before / 2
