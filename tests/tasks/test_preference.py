"""Preference batches, against TRL's own collator."""

import copy

import pytest
import torch

from flamingo_data import Loader
from flamingo_data.errors import ConfigError, NoUsableDataError
from flamingo_data.formats.processor import visuals
from tests.formats.processor.test_families import assert_same
from tests.support.clips import clip
from tests.support.pairs import PAIRS, asking_processor, numbered_pair, pair
from tests.support.vlms import END, FAMILIES, VIDEO, make_processor, members, message, model_of, shard_of

pytest.importorskip("transformers", minversion="5")


def loader_of(folder, samples, name="qwen2.5", task=(), **keys):
    keys = {"evaluate": True, "workers": 0, "batch_size": len(samples), **keys}
    task = {"type": "preference", **dict(task)}
    return Loader(sources=shard_of(folder, *samples), task=task, processor=asking_processor(name), **keys)


def answers_in(batch, name="qwen2.5"):
    rows = zip(batch["input_ids"], batch["completion_mask"])
    return [asking_processor(name).decode(ids[mask == 1]) for ids, mask in rows]


def log_probabilities(name, batch):
    inputs = {field: value for field, value in batch.items() if field != "completion_mask"}
    with torch.no_grad():
        scores = model_of(name)(**inputs).logits[:, :-1].log_softmax(-1)
    return scores.gather(2, batch["input_ids"][:, 1:, None])[..., 0][batch["completion_mask"][:, 1:] == 1]


def trls_batch(processor, pairs):
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

    return DataCollatorForVisionPreference(processor)([{**copy.deepcopy(each), "images": seen} for each, seen in pairs])


def batch_with(processor, folder, pairs):
    shard = shard_of(folder, *(members(*each) for each in pairs))
    [batch] = Loader(sources=shard, task="preference", processor=processor, batch_size=4, evaluate=True, workers=0)
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "next"])
def test_a_batch_is_that_of_trls_collator(tmp_path, name):
    processor = asking_processor(name)
    batch = batch_with(processor, tmp_path, PAIRS)
    if name in ("llava", "next"):  # Their tokenizer adds BOS, in training and at inference. That collator loses it.
        assert (batch["input_ids"][:, 0] == processor.tokenizer.bos_token_id).all()
        batch.update({field: batch[field][:, 1:] for field in ("input_ids", "attention_mask", "completion_mask")})
    assert_same({**batch, "labels": None}, trls_batch(processor, PAIRS), processor)


@pytest.mark.models
def test_the_real_smolvlms_batch_is_that_of_trls_collator(tmp_path):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", size={"longest_edge": 512})
    assert_same({**batch_with(processor, tmp_path, PAIRS), "labels": None}, trls_batch(processor, PAIRS), processor)


@pytest.mark.slow
def test_tools_and_a_generation_prompt_that_answers_lack_are_written_as_trl_does(tmp_path):
    processor = make_processor("qwen3")
    processor.chat_template += "{% if add_generation_prompt %}{{ '<|turn|>assistant\\nThinking:' }}{% endif %}"
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    record = {**PAIRS[0][0], "chosen": [message("assistant", "So:", tool_calls=[call])], "tools": [{"name": "add"}]}
    pairs = [(record, PAIRS[0][1])]
    batch = batch_with(processor, tmp_path, pairs)
    assert answers_in(batch)[0].startswith("So:<call>")
    assert_same({**batch, "labels": None}, trls_batch(processor, pairs), processor)


def test_an_answer_ends_with_eos_if_the_template_ends_it_with_nothing(tmp_path):
    processor = make_processor("llava")
    processor.chat_template = asking_processor("llava").chat_template.replace(f"{END}\\n", " ")
    eos = processor.tokenizer.eos_token
    assert answers_in(batch_with(processor, tmp_path, PAIRS[2:]), "llava") == [f"Two.{eos} ", f"Three.{eos} "]


def test_both_answers_are_cut_at_one_place_and_a_prompt_never(tmp_path):
    asking = [message("user", "Count.")]
    records = [
        pair(asking, "a b c d e f g h i j k l m n o p", "z y x w v u t s r q p o n m l k"),
        pair(asking, "a b c d e f g h i j k l m n o p", "a b c d e f g h i j k l m n o z"),
        pair([message("user", "Count. " * 20)], "a", "b"),
    ]
    [whole] = loader_of(tmp_path, [members(records[0])])
    length = int(whole["completion_mask"][0].argmax()) + 5
    loader = loader_of(tmp_path, [*map(members, records)], task={"max_tokens": length})
    [batch] = loader
    assert all(torch.equal(batch[field], whole[field][:, :length]) for field in whole)
    stats = loader.stats()
    assert (stats["notes"], stats["skipped"]) == ({"truncated": 1}, {"same_answers": 1, "prompt_too_long": 1})


@pytest.mark.parametrize("name", ["qwen2.5", "next"])
def test_an_image_is_decoded_once_and_the_tokens_are_counted(tmp_path, monkeypatch, name):
    loader, decoded, decode = loader_of(tmp_path, [members(*each) for each in PAIRS], name), [], visuals.decode_image
    monkeypatch.setattr(visuals, "decode_image", lambda *args, **more: decoded.append(1) or decode(*args, **more))
    [batch] = loader
    assert len(decoded) == 3
    mask, stats = batch["attention_mask"], loader.stats()
    assert (sum(stats["tokens_by_source"].values()), stats["padding_tokens"]) == (mask.sum(), (1 - mask).sum())
    assert batch.info.spans == [(row, 0, mask[row].sum()) for row in range(3)]


def test_both_answers_get_the_same_frames_of_a_video_and_neither_is_cut_for_it(tmp_path):
    answers = ["Up.", "It goes down, and then up, and then down again."]
    sample = {**members(pair([message("user", VIDEO, "Where?")], *answers)), "mp4": clip(60, 64, 96)}
    [whole] = loader_of(tmp_path, [sample])
    [batch] = loader_of(tmp_path, [sample], task={"max_tokens": whole["input_ids"].shape[1] - 1})
    assert answers_in(batch) == [f"{answer}{END}\n" for answer in answers]
    assert torch.equal(*batch["pixel_values_videos"].chunk(2))
    assert len(batch["pixel_values_videos"]) < len(whole["pixel_values_videos"])
    assert log_probabilities("qwen2.5", batch).isfinite().all()


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_stand_ins_change_no_answers_probability(tmp_path, name):
    [plain], [batch] = (loader_of(tmp_path, [members(*PAIRS[2])], name, stand_ins=s) for s in ([], ["image", "video"]))
    assert "pixel_values" in batch
    torch.testing.assert_close(log_probabilities(name, batch), log_probabilities(name, plain), atol=1e-4, rtol=0)


def test_a_pass_has_no_filler_beside_pairs_and_none_with_an_answer(tmp_path):
    samples = [*map(numbered_pair, range(3))]
    keys = {"equal_steps": True, "batch_size": 1, "world_size": 2}
    batches = [batch for rank in (0, 1) for batch in loader_of(tmp_path, samples, rank=rank, **keys)]
    assert sorted(batch.info.filler for batch in batches) == [[False]] * 3 + [[True]]
    assert all(batch["completion_mask"].any(1).tolist() == [not batch.info.filler[0]] * 2 for batch in batches)
    short = loader_of(tmp_path, samples, evaluate=False, batch_size=2)
    assert [len(batch["input_ids"]) for batch in short] == [4, 2]


@pytest.mark.slow
def test_workers_and_a_resume_give_the_same_batches(tmp_path):
    samples, keys = [*map(numbered_pair, range(8))], {"evaluate": False, "batch_size": 2}
    first = loader_of(tmp_path, samples, **keys)
    states, batches = zip(*((first.state_dict(), batch) for batch in first))
    with loader_of(tmp_path, samples, workers=2, processes=2, **keys) as resumed:
        resumed.load_state_dict(states[0])
        torch.testing.assert_close([*map(dict, resumed)], [*map(dict, batches[1:])], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"packing": True}, "packing does not go with 'task: preference'"),
        ({"loss_weighting": "sample"}, "loss_weighting"),
        ({"task": {"prompts_only": True}}, "prompts_only"),
    ],
)
def test_what_pairs_cannot_honour_is_refused(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        loader_of(tmp_path, [members(*PAIRS[2])], **keys)


def test_pairs_do_not_mix_with_chats(tmp_path):
    shard = shard_of(tmp_path, members(*PAIRS[2]))
    sources = [{"shards": shard, "task": task} for task in ("preference", "conversation")]
    with pytest.raises(ConfigError, match="different kinds of batch"):
        Loader(sources=sources, processor=asking_processor("qwen2.5"), batch_size=2)


def test_ktos_records_give_no_batch_and_a_way_out(tmp_path):
    record = {"messages": [message("user", "One?"), message("assistant", "Two.")], "kto_tag": False}
    with pytest.raises(NoUsableDataError, match=r"KTO.*task: conversation"):
        list(loader_of(tmp_path, [members(record)] * 2, evaluate=False))
