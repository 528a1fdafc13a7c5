"""Any document goes to any format that can express it, also to one of the user's."""

import re
from pathlib import Path

import pytest

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from flamingo_data.task import Sample
from tests.support.chats import context, decode, picture, shades, task_of


def test_the_format_in_the_manual_loads_and_packs(tokenizer, captions, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text("utf-8")
    (tmp_path / "text_first.py").write_text(
        re.search(r"# flamingo_data/formats/text_first.py\n(.*?)```", manual, re.S)[1]
    )
    monkeypatch.syspath_prepend(tmp_path)
    keys = {"sources": captions, "tokenizer": tokenizer, "batch_size": 1, "workers": 0, "evaluate": True}
    [usual, *_] = Loader(task="caption", **keys)
    own = {"type": "caption", "format": "text_first:TextFirst", "max_tokens": 32}
    [batch, *_] = Loader(task=own, **keys)
    assert batch["input_ids"][0].tolist() == [*usual["input_ids"][0, 1:-2].tolist(), usual["input_ids"][0, 0]]
    assert batch["images"].flatten().equal(usual["images"].flatten())
    packed = Loader(task=own, packing={"max_tokens": 256, "max_images": 4}, **keys)
    assert sum(int(batch["num_images"].sum()) for batch in packed) == 80 > packed.stats()["batches"]


def test_a_caption_in_nevas_format():
    task = task_of("caption", context(), format="neva", placeholder={"tokens": "<image>", "patch_size": 14})
    example = task.prepare(Sample("key", {"png": picture(10), "txt": b"A cat."}))
    assert re.fullmatch(r"(<image>){4}\s?A cat\.</s>", decode(task, example.ids))
    assert shades(example) == [10]


def test_a_format_that_cannot_write_a_kind_names_those_that_can():
    with pytest.raises(ConfigError, match=r"'plain' cannot write a chat.*neva"):
        task_of("conversation", context(), format="plain")
