"""For every family: the processor's own ids and pixels, labels on the answers, and a packed loss that is the same."""

import copy
import io
import logging

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageOps

from flamingo_data import Loader, Sample
from flamingo_data.errors import ConfigError
from flamingo_data.formats.processor import visuals
from flamingo_data.media.buffers import BufferPool
from flamingo_data.runtime.tensors import finish
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext
from tests.support.clips import clip
from tests.support.vlms import (
    END,
    FAMILIES,
    IMAGE,
    OTHERS,
    VIDEO,
    make_processor,
    members,
    message,
    model_of,
    pictures,
    processor_of,
    shard_of,
    trained_texts,
)

pytest.importorskip("transformers", minversion="5")

CHATS = [
    (
        [
            message("system", "Be brief."),
            message("user", IMAGE, "What is in this image?"),
            message("assistant", "A cat."),
            message("user", "And in ", IMAGE, IMAGE, "?"),
            message("assistant", "Two dogs, 猫."),
        ],
        pictures((90, 40), (33, 150), (20, 20)),
    ),
    ([message("user", "No picture?"), message("assistant", "None.")], []),
    ([message("user", IMAGE, "This?"), message("assistant", "A page.")], pictures((131, 70))),
    ([message("user", "Say: ", IMAGE), message("assistant", "A photo.")], pictures((17, 45))),
]
EVERY = pytest.mark.parametrize("name", [*FAMILIES, *OTHERS])


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return shard_of(tmp_path_factory.mktemp("chats"), *(members({"messages": chat}, images) for chat, images in CHATS))


def load(shards, processor, task="conversation", **keys):
    keys = {"batch_size": 4, "evaluate": True, "workers": 0, **keys}
    return Loader(sources=shards, task=task, processor=processor, **keys)


def own_batch(processor, chats, **inputs):
    texts = [processor.apply_chat_template(chat) for chat, _ in chats]
    if any(images for _, images in chats):
        inputs["images"] = [images for _, images in chats]
    with_bos = not texts[0].startswith(processor.tokenizer.bos_token)
    return processor(text=texts, padding=True, add_special_tokens=with_bos, return_tensors="pt", **inputs)


def assert_same(ours, theirs, processor):
    assert set(ours) == {*theirs, "labels"}
    level = 1 / 255 / max(processor.image_processor.image_std)
    for name, value in theirs.items():
        slack = 2.001 * level if name.startswith("pixel_values") else 0
        torch.testing.assert_close(ours[name].double(), value.double(), atol=slack, rtol=0, msg=name)


def total_loss(name, batch):
    with torch.no_grad():
        return float(model_of(name)(**batch).loss * (batch["labels"][:, 1:] >= 0).sum())


@EVERY
def test_a_batch_is_the_processors_own_with_labels_on_the_answers(name, chats, caplog):
    processor = processor_of(name)
    with caplog.at_level(logging.INFO, "flamingo_data"):
        loader = load(chats, processor)
    assert ("runs unfused" if name == "next" else "runs on the fused path") in caplog.text
    [batch] = loader
    assert_same(batch, own_batch(processor, CHATS), processor)
    for labels, ids, (chat, _) in zip(batch["labels"], batch["input_ids"], CHATS):
        answers = [turn["content"][0]["text"] + END for turn in chat if turn["role"] == "assistant"]
        assert trained_texts(processor, labels) == answers
        assert ((labels == ids) | (labels == -100)).all()
    assert [sample["key"] for sample in loader.trace()] == ["0", "1", "2", "3"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava", "onevision", "idefics3", "qwen2", "gemma3"])
def test_the_geometry_holds_at_any_size(name):
    processor = processor_of(name)
    task = make_task("conversation", TaskContext(processor=processor))

    @settings(max_examples=40)
    @given(st.lists(st.tuples(st.integers(4, 200), st.integers(4, 200)), min_size=1, max_size=2))
    def check(sizes):
        chat, images = [message("user", *[IMAGE] * len(sizes)), message("assistant", "A.")], pictures(*sizes)
        example = task.prepare(Sample("a", members(b"", images)).replace(json={"messages": chat}))
        assert_same(finish(task.collate([example]), BufferPool()), own_batch(processor, [(chat, images)]), processor)

    check()


@pytest.mark.slow
@EVERY
def test_packing_gives_the_unpacked_loss(name, chats):
    processor = processor_of(name)
    alone = sum(total_loss(name, batch) for batch in load(chats, processor, batch_size=1))
    [padded] = load(chats, processor)
    longest = padded["input_ids"].shape[1]
    [packed] = load(chats, processor, packing={"max_tokens": longest + 50})
    assert 1 < len(packed["input_ids"]) < 4
    assert total_loss(name, packed) == pytest.approx(alone, rel=1e-5)
    assert total_loss(name, padded) == pytest.approx(alone, rel=1e-5)
    leaky = {**packed, "attention_mask": torch.ones_like(packed["input_ids"])}
    assert total_loss(name, leaky) != pytest.approx(alone, rel=1e-4)


def test_flash_attention_gets_the_sequences_of_the_flattened_rows(chats):
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    [batch] = load(chats, processor_of("llava"), packing={"max_tokens": 150})
    (ends, _), (longest, _) = prepare_fa_kwargs_from_position_ids(batch["position_ids"])
    assert len(ends) <= 1 + len(CHATS) + len(batch["input_ids"])
    for side in "qk":
        torch.testing.assert_close(batch[f"cu_seq_lens_{side}"], ends)
        assert batch[f"max_length_{side}"] == longest
    assert batch.to("meta")["pixel_values"].is_meta


def test_no_row_has_more_patches_than_its_bound(chats):
    processor = processor_of("qwen2")
    loader = load(chats, processor, packing={"max_patches": 80}, batch_size=1)
    assert 60 < max(len(batch.get("pixel_values", ())) for batch in loader) <= 80
    assert (loader.stats()["delivered"], loader.stats()["notes"]) == (4, {"truncated": 1})


@pytest.mark.parametrize("name", ["onevision", "idefics3", "qwen2", "gemma3", "next"])
def test_a_cut_keeps_whole_images_and_decodes_no_other(name, monkeypatch):
    processor, (chat, images), decoded = processor_of(name), CHATS[0], []
    context = TaskContext(processor=processor)
    length = own_batch(processor, [CHATS[0]])["input_ids"].shape[1]
    tasks = [make_task({"type": "conversation", "max_tokens": most}, context) for most in range(length - 1, 3, -5)]
    decode = visuals.decode_image
    monkeypatch.setattr(visuals, "decode_image", lambda *given, **more: decoded.append(1) or decode(*given, **more))
    marker, counts = context.adapter.markers["image"], set()
    for task in tasks:
        decoded.clear()
        [example] = task.prepare_all([Sample("a", members(b"", images)).replace(json={"messages": chat})])
        count = 0 if isinstance(example, Exception) else len(example.images)
        assert len(decoded) == count or name == "next"
        if not count:
            assert example.reason == "nothing_to_train"
            continue
        counts.add(count)
        text = marker.join(processor.apply_chat_template(chat).split(marker)[: count + 1])
        own = processor(text=[text], images=[images[:count]], add_special_tokens=name != "gemma3")["input_ids"][0]
        assert example.ids.tolist() == own[: task.example_budget.tokens]
        assert not set(own[task.example_budget.tokens :]) & set(
            processor.tokenizer.encode(marker, add_special_tokens=False)
        )
    assert {1, 3} <= counts


@pytest.mark.parametrize("name", ["idefics3", "next"])
def test_a_flip_mirrors_the_image_and_not_each_tile(name, tmp_path):
    processor, (chat, [image]) = processor_of(name), CHATS[2]
    task = {"type": "conversation", "flip_probability": 1}
    shard = shard_of(tmp_path, members({"messages": chat}, [image]))
    [batch] = load(shard, processor, task, evaluate=False, batch_size=1, batches_per_epoch=1)
    assert_same(batch, own_batch(processor, [(chat, [ImageOps.mirror(image)])]), processor)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onevision", "qwen2.5"])
def test_a_fixed_number_of_frames_is_the_processors_own_and_packs(name, tmp_path):
    from transformers.video_utils import VideoMetadata

    processor, chat = processor_of(name), [message("user", VIDEO, "What happens?"), message("assistant", "Bands.")]
    samples = [{"json": {"messages": chat}, "0.mp4": clip(10)}, members({"messages": CHATS[2][0]}, CHATS[2][1])]
    shard = shard_of(tmp_path, *samples, samples[0])
    task = {"type": "conversation", "video": {"frames": 4, "tokens_per_second": 25}}
    batches = list(load(shard, processor, task, batch_size=1))
    with av.open(io.BytesIO(clip(10))) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        fps = float(file.streams.video[0].average_rate)
    metadata = VideoMetadata(10, fps, duration=10 / fps, frames_indices=[0, 3, 6, 9])
    own = own_batch(
        processor, [(chat, [])], videos=[[frames[::3]]], video_metadata=[[metadata]], do_sample_frames=False
    )
    assert_same(batches[0], own, processor)
    [packed] = load(shard, processor, task, packing={"max_tokens": 1024})
    assert len(packed["input_ids"]) == 1
    assert total_loss(name, packed) == pytest.approx(sum(total_loss(name, batch) for batch in batches), rel=1e-5)
    if name == "qwen2.5":
        with pytest.raises(ConfigError, match="tokens_per_second"):
            list(load(shard, processor, packing=True))


def test_settings_that_the_fused_path_would_miss_have_the_processor_called(chats, caplog):
    processor = make_processor("qwen2")
    processor.image_processor.rescale_factor = 1 / 200
    with caplog.at_level(logging.INFO, "flamingo_data"):
        [batch] = load(chats, processor)
    assert "runs unfused: the fused path differs in pixel_values" in caplog.text
    assert_same(batch, own_batch(processor, CHATS), processor)


def test_a_processor_whose_batches_cannot_be_made_is_refused(chats):
    class WithMask(type(processor_of("llava"))):
        def __call__(self, **inputs):
            batch = super().__call__(**inputs)
            return {**batch, "cross_attention_mask": batch["attention_mask"]}

    processor = copy.copy(processor_of("llava"))
    processor.__class__ = WithMask
    with pytest.raises(ConfigError, match="differ from the loader's in cross_attention_mask"):
        load(chats, processor)


@pytest.mark.slow
def test_a_saved_processor_resumes_exactly_in_other_processes(chats, tmp_path):
    processor_of("qwen2.5").save_pretrained(tmp_path)
    keys = {"evaluate": False, "packing": {"max_tokens": 200, "block_rows": 3}, "batch_size": 2, "batches_per_epoch": 5}
    first = load(chats, processor_of("qwen2.5"), **keys)
    next(iter(first))
    with load(chats, str(tmp_path), workers=2, start_method="spawn", **keys) as second:
        second.load_state_dict(first.state_dict())
        pairs = list(zip(first, second))
    assert len(pairs) == 4
    for ours, theirs in pairs:
        torch.testing.assert_close(dict(ours), dict(theirs), atol=0, rtol=0)
