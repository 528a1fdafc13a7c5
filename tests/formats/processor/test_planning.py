"""With a processor, packed examples are planned from their images' headers, and decoded only when their row is due."""

import json

import pytest
import torch

from flamingo_data import Loader, step_loss
from flamingo_data.errors import NoUsableDataError
from flamingo_data.formats.processor import expansion
from flamingo_data.loader import LoaderControl
from tests.support.shards import encode, picture, write_shards
from tests.support.streams import take
from tests.support.vlms import IMAGE, VIDEO, message, model_of, processor_of

pytest.importorskip("transformers", minversion="5")

BROKEN = range(3, 40, 9)


def png(number, place=0):
    """A broken one has a sound header."""
    file = encode(picture(40 + 5 * number, (24 + number, 60 - number), number + place), "PNG")
    return file[: 60 if number in BROKEN and not place else None]


def chat(number):
    turns = [message("user", IMAGE, "What?"), message("assistant", "A cat. " * (1 + number % 5))]
    return {"json": {"messages": turns}, "png": png(number)}


def page(number):
    record = {"texts": [None, "A cat. " * (1 + number % 5), None, "A dog."], "images": ["0.png", None, "1.png", None]}
    return {"json": record, "0.png": png(number), "1.png": png(number, 1)}


@pytest.fixture(scope="module", params=["conversation", "interleaved"])
def make(request, tmp_path_factory):
    shards = write_shards(
        tmp_path_factory.mktemp("shards"), [20, 20], chat if request.param == "conversation" else page
    )
    packing = {"max_tokens": 200, "block_rows": 4, "split_documents": True}
    shared = {"sources": shards, "task": request.param, "packing": packing, "batch_size": 1, "workers": 0}
    return lambda **keys: Loader(processor=processor_of("qwen3"), **{**shared, **keys})


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each image that is decoded."""
    images, render = [], expansion.render

    def counting(image, *arguments):
        rendered = render(image, *arguments)
        images.append(image)
        return rendered

    monkeypatch.setattr(expansion, "render", counting)
    return images


def examples_of(loader):
    """Each example's ids, labels and pixels, by its key."""
    examples, image_id = {}, loader.processor.image_token_id
    for batch in loader:
        pixels = batch.get("pixel_values", torch.zeros(0))
        for key, (row, start, stop) in zip(batch.info.keys, batch.info.spans):
            ids, labels = (batch[name][row, start:stop].tolist() for name in ("input_ids", "labels"))
            own, pixels = pixels[: 4 * ids.count(image_id)], pixels[4 * ids.count(image_id) :]
            assert examples.setdefault(key, (ids, labels[1:], own.numpy().tobytes()))
    return examples


@pytest.mark.parametrize("keys", [{}, pytest.param({"workers": 2, "processes": 2}, marks=pytest.mark.slow)])
def test_examples_and_counts_are_those_of_decoding_at_once(make, keys, caplog):
    with make(**keys) as planning, make(balance=False) as eager:
        assert examples_of(planning) == examples_of(eager)
    counts = [{name: each.stats()[name] for name in ("delivered", "skipped", "notes")} for each in (planning, eager)]
    assert counts[0] == counts[1]
    assert {**counts[0]["skipped"], **counts[0]["notes"]} == {"corrupt_image": len(BROKEN)}
    assert "cannot be pickled" not in caplog.text


def test_a_skip_decodes_nothing_and_a_resume_only_what_it_delivers(make, decoded):
    first, resumed, skipping = (make(batches_per_epoch=50) for _ in range(3))
    take(first, 5), decoded.clear()
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    skipping.skip(5)
    assert not decoded
    batches = take(resumed, 8)
    assert len(decoded) == sum(len(batch.get("image_grid_thw", ())) for batch in batches)
    for other in first, skipping:
        torch.testing.assert_close([*map(dict, take(other, 8))], [*map(dict, batches)], atol=0, rtol=0)


def test_a_row_whose_only_example_proves_broken_is_all_padding(tmp_path):
    shards = write_shards(tmp_path, [6], chat)
    keys = {"sources": shards, "task": {"type": "conversation", "max_images": 1}, "processor": processor_of("qwen3")}
    keys |= {"packing": {"max_tokens": 200, "max_images": 1}, "batch_size": 1, "workers": 0}
    loader = Loader(**keys)
    [empty] = [batch for batch in loader if not batch.info.keys]
    assert (empty["labels"] == -100).all()
    assert empty["cu_seq_lens_q"].tolist() == [0, 200]
    assert (loader.stats()["batches"], loader.stats()["skipped"]) == (6, {"corrupt_image": 1})
    assert [row.padding for row in LoaderControl(loader).spec.collator.describe(empty)] == [200]
    [empty] = [batch for batch in Loader(**keys, stand_ins=["image"]) if not batch.info.keys]
    assert len(empty["image_grid_thw"]) == 1
    assert step_loss(model_of("qwen3"), empty) == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "onevision"])
def test_planned_clips_pass_between_processes(tmp_path, name, caplog):
    clip = pytest.importorskip("tests.support.clips").clip
    turns = [message("user", VIDEO, "What?"), message("assistant", "A cat.")]
    shards = write_shards(tmp_path, [6], lambda number: {"json": {"messages": turns}, "mp4": clip(4 + number)})
    keys = {"sources": shards, "task": "conversation", "processor": processor_of(name), "batch_size": 1}
    keys["packing"] = {"max_tokens": 400}
    with Loader(**keys, workers=0) as alone, Loader(**keys, workers=2, processes=2) as helped:
        torch.testing.assert_close([*map(dict, helped)], [*map(dict, alone)], atol=0, rtol=0)
        assert helped.stats()["delivered"] == 6
    assert "cannot be pickled" not in caplog.text


@pytest.mark.parametrize("keys", [{}, {"batches_per_epoch": 50, "limits": {"skips_at_start": 8}}])
def test_a_source_that_never_decodes_is_named_also_beside_a_sound_one(tmp_path, keys):
    sources = []
    for name, number in ("sound", 0), ("broken", BROKEN[0]):
        (tmp_path / name).mkdir()
        sources.append({"name": name, "shards": write_shards(tmp_path / name, [8], lambda _, n=number: chat(n))})
    sizes = {"packing": {"max_tokens": 200, "block_rows": 2}, "batch_size": 1, "workers": 0}
    with pytest.raises(NoUsableDataError, match=r"of broken\.\n  corrupt_image"):
        list(Loader(sources=sources, task="conversation", processor=processor_of("qwen3"), **sizes, **keys))
