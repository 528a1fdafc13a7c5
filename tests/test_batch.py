"""`batch.info`, and the account in tokens."""

import copy
import dataclasses
import gc
import pickle
import weakref
from collections import Counter

import pytest
import torch

from flamingo_data import Loader
from tests.support.mixed_chats import chat_loader, mixed_sources
from tests.support.streams import number_shards
from tests.support.token_rows import token_loader
from tests.support.vlms import processor_of


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return mixed_sources(tmp_path_factory.mktemp("chats"), videos=False)


@pytest.mark.parametrize("packing", [False, {"max_tokens": 200}])
def test_spans_cut_each_example_out_of_its_batch_and_the_stats_count_them(sources, packing):
    alone = {
        (batch.info.sources[0], batch.info.keys[0]): batch
        for batch in chat_loader(sources, batch_size=1, evaluate=True)
    }
    loader, seen, padding = chat_loader(sources, batch_size=3, packing=packing, stand_ins=["image"]), [], 0
    for batch in list(loader):  # Each keeps its own info, however far the loader has gone.
        info = batch.info
        assert "info" not in batch
        padding += batch["input_ids"][: info.filler.count(False)].numel()
        for source, key, (row, start, stop) in zip(info.sources, info.keys, info.spans):
            assert torch.equal(batch["input_ids"][row, start:stop], alone[source, key]["input_ids"][0])
            seen += [(source, key)] * (not info.filler[row])
    assert sorted(seen) == sorted(alone)
    assert info.filler == loader.filler

    tokens, labels, images = Counter(), Counter(), Counter()
    for (source, _), batch in alone.items():
        tokens[source] += batch["input_ids"].numel()
        labels[source] += int((batch["labels"][:, 1:] != -100).sum())
        images[source] += len(batch.get("image_grid_thw", ()))
    stats = loader.stats()
    assert [stats[f"{kind}_by_source"] for kind in ("tokens", "labels", "images")] == [
        *map(dict, (tokens, labels, images))
    ]
    assert stats["padding_tokens"] == padding - sum(tokens.values())


def test_truncations_are_counted_by_source(captions, tokenizer):
    tasks = {"short": {"type": "caption", "max_tokens": 5}, "long": {"type": "caption", "max_tokens": 500}}
    sources = [{"name": name, "shards": captions, "task": task} for name, task in tasks.items()]
    loader = Loader(sources=sources, tokenizer=tokenizer, batch_size=4, batches_per_epoch=2, workers=0)
    assert all(batch.info.keys == batch["keys"] for batch in loader)
    assert loader.stats()["truncated_by_source"] == {"short": 4}


@pytest.mark.parametrize("kind", ["dict", "processor"])
def test_info_survives_moves_and_copies(sources, tmp_path, kind):
    own = token_loader(number_shards(tmp_path, [8]), batches_per_epoch=2)
    batch = next(iter(own if kind == "dict" else chat_loader(sources, loss_weighting="sqrt")))
    for moved in copy.copy(batch), batch.copy(), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)):
        assert moved.to("meta").info.keys == batch.info.keys
    moved = batch.to("meta")
    assert moved["input_ids"].is_meta
    assert getattr(moved["labels"], "weights", moved["labels"]).is_meta


def test_to_reaches_nested_tensors_as_frameworks_do(tmp_path):
    @dataclasses.dataclass
    class Boxes:
        corners: torch.Tensor

    batch = next(iter(token_loader(number_shards(tmp_path, [8]), batches_per_epoch=2)))
    batch["more"] = [{"boxes": Boxes(torch.ones(2))}, (torch.ones(1), "text")]
    [first, (tensor, text)] = batch.to("meta")["more"]
    assert (first["boxes"].corners.is_meta, tensor.is_meta, text) == (True, True, "text")
    assert not batch["input_ids"].is_meta


def test_a_batch_does_not_keep_its_loader_alive(sources):
    loader = Loader(sources=sources, task="conversation", processor=processor_of("qwen2"), batch_size=1, workers=0)
    batch, alive = next(iter(loader)), weakref.ref(loader)
    del loader
    gc.collect()
    assert batch.info.keys
    assert alive() is None
