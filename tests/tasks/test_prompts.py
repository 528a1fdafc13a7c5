"""Batches for `generate`."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from tests.formats.processor.test_families import assert_same
from tests.support.clips import clip
from tests.support.pairs import PAIRS, asking_processor
from tests.support.shards import encode
from tests.support.vlms import FAMILIES, VIDEO, members, message, model_of, pictures, shard_of

pytest.importorskip("transformers", minversion="5")

PROMPTS = [members({"messages": record["prompt"] + record["chosen"]}, images) for record, images in PAIRS]


def loader_of(sources, name="qwen2.5", task=(), **keys):
    keys = {"evaluate": True, "workers": 0, "batch_size": 3, **keys}
    task = {"type": "conversation", "prompts_only": True, **dict(task)}
    return Loader(sources=sources, task=task, processor=asking_processor(name), **keys)


def own_inputs(processor, pairs):
    texts = [processor.apply_chat_template(record["prompt"], add_generation_prompt=True) for record, _ in pairs]
    images = [images for _, images in pairs]
    options = {"padding": True, "padding_side": "left", "add_special_tokens": not texts[0].startswith("<s>")}
    return processor(text=texts, images=images if any(images) else None, return_tensors="pt", **options)


def generated(name, batch):
    """Each row's tokens, and their scores."""
    options = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True}
    output = model_of(name).generate(**batch, **options, return_dict_in_generate=True)
    return output.sequences[:, -6:], torch.stack(output.logits, 1)


def assert_generates_as_alone(name, batch, alone):
    expected = [torch.cat(each) for each in zip(*(generated(name, inputs) for inputs in alone))]
    torch.testing.assert_close(generated(name, batch), expected, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "next"])
def test_a_batch_is_the_processors_and_generates_what_each_prompt_does_alone(tmp_path, name):
    shard, processor = shard_of(tmp_path, *PROMPTS), asking_processor(name)
    [batch] = loader_of(shard, name)
    assert_same({**batch, "labels": None}, own_inputs(processor, PAIRS), processor)
    assert "labels" not in batch
    alone = list(loader_of(shard, name, batch_size=1))
    assert_generates_as_alone(name, batch, alone)
    for with_stand_ins, plain in zip(loader_of(shard, name, batch_size=1, stand_ins=["image", "video"]), alone):
        assert "pixel_values" in with_stand_ins
        assert_generates_as_alone(name, with_stand_ins, [plain])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"])
def test_videos_and_stand_ins_generate_what_they_do_alone(tmp_path, name):
    video = {**members({"messages": [message("user", VIDEO, "Where?")]}), "mp4": clip(30, 64, 96)}
    shard = shard_of(tmp_path, video, PROMPTS[2])
    [batch] = loader_of(shard, name, stand_ins=["image", "video"])
    assert_generates_as_alone(name, batch, loader_of(shard, name, batch_size=1))


@pytest.mark.parametrize("equal_steps", [False, True])
def test_two_ranks_ask_each_question_once_with_its_record(tmp_path, equal_steps):
    image = {"bytes": encode(pictures((40, 40))[0]), "path": None}
    rows = [{"question_id": n, "question": f"Is it {'no, ' * n}{n}?", "answers": [str(n), "yes"]} for n in range(7)]
    pq.write_table(pa.Table.from_pylist([{**row, "image": image} for row in rows]), tmp_path / "a.parquet", 2)
    seen = []
    for rank in (0, 1):
        for batch in loader_of(str(tmp_path / "a.parquet"), rank=rank, world_size=2, equal_steps=equal_steps):
            assert [record is None for record in batch.info.records] == batch.info.filler
            for record, (row, start, stop) in zip(batch.to("cpu").info.records, batch.info.spans):
                assert batch["attention_mask"][row].tolist() == [0] * start + [1] * (stop - start)
                if record:
                    assert record["question"] in asking_processor("qwen2.5").decode(batch["input_ids"][row])
                    seen.append(record)
    assert sorted(seen, key=lambda record: record["question_id"]) == rows


def test_a_record_keeps_the_path_of_its_image_and_its_ignored_fields(tmp_path):
    (tmp_path / "7.jpg").write_bytes(encode(pictures((40, 40))[0]))
    record = {"question_id": 7, "image": "7.jpg", "text": "What?", "mask": "masks/7.png"}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    [batch] = loader_of([{"shards": str(tmp_path / "a.jsonl"), "ignore": ["mask"]}])
    assert batch.info.records == [record]


def test_a_prompt_is_whole_or_skipped_and_by_default_may_be_long(tmp_path):
    shard = shard_of(tmp_path, members({"question": "What? " * 2500}), PROMPTS[2])
    assert [len(batch.info.records) for batch in loader_of(shard)] == [2]
    loader = loader_of(shard, task={"max_tokens": 100})
    assert [batch.info.keys for batch in loader] == [["1"]]
    assert loader.stats()["skipped"] == {"prompt_too_long": 1}


@pytest.mark.parametrize(
    ("keys", "name"), [({"packing": True}, "packing"), ({"task": {"keep_turns": {"ratings": 1}}}, "keep_turns")]
)
def test_what_prompts_cannot_honour_is_refused(tmp_path, keys, name):
    with pytest.raises(ConfigError, match=f"{name} does not go with '?prompts_only"):
        loader_of(shard_of(tmp_path, *PROMPTS), **keys)
