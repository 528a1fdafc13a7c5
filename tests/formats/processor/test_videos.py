"""A clip gets the frames, timestamps, ids and pixels that its processor would give it, and never costs its answer."""

import json
import logging
import random
import tarfile

import av
import numpy as np
import pytest
import torch

from flamingo_data import Loader, Sample
from flamingo_data.errors import ConfigError, StateError
from flamingo_data.formats.format import Cutting
from flamingo_data.formats.processor.videos import planner
from flamingo_data.media.video.clip import Clip
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext
from tests.support.clips import clip, encode, with_display_matrix
from tests.support.commands import ROOT, put, run, run_json
from tests.support.video_chats import (
    ANSWER,
    chat,
    loader_of,
    numbers_in,
    panning,
    video_processor_of,
    with_settings,
)
from tests.support.vlms import END, IMAGE, VIDEO, model_of, pictures, trained_texts

pytest.importorskip("transformers", minversion="5")
ROOMY = {"max_tokens": 4000}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    files = {
        "even.mp4": encode(panning(45), fps=6),
        "short.mp4": encode(panning(3, 40, 30)),
        "variable.mp4": encode(panning(30), milliseconds=[index * (5 * index + 40) for index in range(30)]),
        "turned.mp4": with_display_matrix(encode(panning(22), fps=4), 0, -1, 1, 0),
        "minute.mp4": clip(240, fps=4),
        "seconds.mp4": clip(16, fps=4),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    pictures((40, 60))[0].save(folder / "still.png")
    return folder


def own_batch(processor, path, **options):
    """From the file, by transformers' reader for PyAV. Rate and rotation are as in torchcodec, its usual one."""
    from transformers.video_utils import load_video

    with av.open(path) as file:
        shown = [(each.pts * each.time_base, each.duration * each.time_base) for each in file.demux() if each.size]
    seconds = float(max(map(sum, shown)) - min(start for start, _ in shown))

    def fetch(paths, sample_indices_fn):
        def sample(metadata):
            metadata.fps, metadata.duration = len(shown) / seconds, seconds
            return sample_indices_fn(metadata=metadata) if sample_indices_fn else np.arange(len(shown))

        frames, metadata = load_video(str(path), backend="pyav", sample_indices_fn=sample)
        return [np.rot90(frames, path.stem == "turned", axes=(1, 2)).copy()], [metadata]

    messages = chat({**VIDEO, "video": str(path)})["messages"]
    return with_settings(processor, fetch_videos=fetch).apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
    )


def assert_same(batch, own, processor):
    assert batch.keys() - {"labels"} == own.keys()
    for name, value in own.items():
        slack = 2.01 / 255 / max(processor.video_processor.image_std) if name.startswith("pixel_values") else 0
        torch.testing.assert_close(batch[name].float(), value.float(), atol=slack, rtol=0, msg=name)


@pytest.mark.parametrize(
    ("name", "options", "settings"),
    [
        ("qwen3", {}, {}),
        ("qwen2.5", {}, {}),
        ("smolvlm", {}, {}),
        pytest.param("qwen2", {"fps": 2}, {"fps": 2, "do_sample_frames": True}, marks=pytest.mark.slow),
        pytest.param(
            "qwen2.5",
            {"fps": 3, "max_frames": 14},
            {"fps": 3, "max_frames": 14, "do_sample_frames": True},
            marks=pytest.mark.slow,
        ),
        pytest.param("qwen3", {"fps": 0.5, "min_frames": 7}, {"fps": 0.5, "min_frames": 7}, marks=pytest.mark.slow),
        pytest.param("smolvlm", {"fps": 2, "max_frames": 12}, {"fps": 2, "num_frames": 12}, marks=pytest.mark.slow),
    ],
)
def test_a_clip_is_what_its_processor_makes_of_the_file(clips, name, options, settings, caplog):
    names, processor = ["even.mp4", "short.mp4", "variable.mp4", "turned.mp4"], video_processor_of(name)
    with caplog.at_level(logging.INFO, "flamingo_data"):
        batches = list(loader_of(clips, [chat(video=each) for each in names], name, {"video": options, **ROOMY}))
    assert "videos run on the fused path" in caplog.text
    assert len(batches) == len(names)
    for batch, file in zip(batches, names):
        assert_same(batch, own_batch(with_settings(processor, **settings), clips / file), processor)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "smolvlm"])
def test_a_processor_that_is_not_fused_gives_the_same(clips, name, monkeypatch, caplog):
    monkeypatch.setattr(planner, "FUSED_VIDEOS", {})
    with caplog.at_level(logging.INFO, "flamingo_data"):
        [batch] = loader_of(clips, [chat(video="even.mp4")], name, ROOMY)
    assert "videos run unfused" in caplog.text
    assert_same(batch, own_batch(video_processor_of(name), clips / "even.mp4"), video_processor_of(name))


@pytest.mark.slow
def test_clips_that_the_model_stacks_have_equal_numbers_of_frames(clips):
    records = [chat(video="even.mp4"), chat(video="short.mp4"), chat({**VIDEO, "video": "even.mp4", "nframes": 2})]
    loader = loader_of(clips, records, "onevision", batch_size=3)
    [batch] = loader
    assert batch["pixel_values_videos"].shape[:2] == (2, 8)
    assert loader.stats()["skipped"] == {"unsupported_content": 1}
    with pytest.raises(ConfigError, match=r"Set video\.frames"):
        loader_of(clips, records, "onevision", {"video": {"fps": 2}})


def test_longer_clips_get_more_frames_unless_the_count_is_fixed(clips):
    records = [chat(video="seconds.mp4"), chat(video="minute.mp4")]

    def counts(**video):
        return [len(numbers_in(batch)[0]) for batch in loader_of(clips, records, "qwen3", {"video": video, **ROOMY})]

    assert counts() == [8, 120]
    assert counts(fps=1, min_frames=6, max_frames=20) == [6, 20]
    assert counts(frames=10) == [10, 10]
    with pytest.raises(ConfigError, match="fixes the count"):
        counts(frames=10, fps=1)


def fit(clips, name="qwen3", record=None, **task):
    loader = loader_of(clips, [record or chat(video="minute.mp4")], name, task)
    [batch] = loader
    assert trained_texts(video_processor_of(name), batch["labels"][0])[0].strip().startswith(ANSWER)
    assert batch["input_ids"].shape[1] <= task.get("max_tokens", 2048)
    assert "truncated" not in loader.stats()["notes"]
    return batch, loader.stats()["notes"]


def test_a_clip_that_would_not_fit_gets_smaller_frames_and_then_fewer(clips):
    whole, notes = fit(clips, **ROOMY)
    length = whole["input_ids"].shape[1]
    assert (whole["video_grid_thw"].tolist(), notes) == ([[60, 6, 10]], {})
    assert fit(clips, max_tokens=length)[0]["video_grid_thw"].tolist() == [[60, 6, 10]]

    smaller, notes = fit(clips, max_tokens=length - 1)
    assert (smaller["video_grid_thw"].tolist(), notes) == ([[60, 4, 8]], {"video_frames_shrunk": 1})

    fewer, notes = fit(clips, max_tokens=300)
    [numbers] = numbers_in(fewer)
    assert notes == {"video_frames_shrunk": 1, "video_frames_dropped": 1}
    assert (numbers[0], numbers[-1]) == (0, 239)
    assert np.ptp(np.diff(numbers)) <= 1
    assert fewer["input_ids"].shape[1] > 260

    assert len(fit(clips, max_patches=100, **ROOMY)[0]["pixel_values_videos"]) in range(75, 101)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "smolvlm"])
def test_no_answer_is_cut_off_for_its_clips(clips, name):
    draw = random.Random(name)
    for _ in range(8):
        videos = draw.choices(["minute.mp4", "seconds.mp4", "short.mp4"], k=draw.randint(1, 2))
        record = chat(IMAGE, *[VIDEO] * len(videos), videos=videos, image="still.png")
        least = 600 if name == "smolvlm" else 160
        batch, _ = fit(clips, name, record, max_tokens=draw.randint(least, least + 200))
        assert name == "smolvlm" or len(batch["video_grid_thw"]) == len(videos)
        assert name == "smolvlm" or trained_texts(video_processor_of(name), batch["labels"][0]) == [ANSWER + END]


def test_a_text_that_leaves_no_room_is_counted(clips):
    records = [chat(video="seconds.mp4"), chat(video="seconds.mp4", answer="long " * 300)]
    loader = loader_of(clips, records, "qwen3", {"max_tokens": 200})
    assert len(list(loader)) == 1
    assert loader.stats()["skipped"] == {"no_room_for_video": 1}


def test_a_draft_has_its_tokens_before_any_frame_is_taken(clips, monkeypatch):
    task = make_task("conversation", TaskContext(processor=video_processor_of("qwen3")))
    sample = Sample("key", {"json": json.dumps(chat()).encode(), "mp4": clip(16, fps=4)})
    with monkeypatch.context() as patch:
        patch.delattr(Clip, "frames")
        [draft] = task.format.drafts(task.reader.read(sample), Cutting("key", task.example_budget, False, None, print))
    assert draft.finish().labels.tolist() == draft.labels


def token_losses(name, batch):
    with torch.no_grad():
        logits = model_of(name)(**{key: value for key, value in batch.items() if key != "labels"}).logits
    labels = batch["labels"][:, 1:]
    return torch.nn.functional.cross_entropy(logits[:, :-1][labels >= 0], labels[labels >= 0], reduction="none")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "qwen2.5", "qwen3", "smolvlm"])
def test_packed_video_chats_give_each_tokens_unpacked_loss(clips, name, tmp_path):
    """The processor comes from a model's folder, where Qwen2.5-VL's config says how its positions count time."""
    from transformers import AutoProcessor

    video_processor_of(name).save_pretrained(tmp_path)
    model_of(name).config.save_pretrained(tmp_path)
    processor, task = AutoProcessor.from_pretrained(tmp_path), {"video": {"fps": 1.5}}
    records = [chat(video=each, id=each) for each in ("even.mp4", "variable.mp4", "turned.mp4")]
    records.append(chat(IMAGE, VIDEO, VIDEO, image="still.png", videos=["short.mp4", "seconds.mp4"], id="mixed"))
    alone = {batch.info.keys[0]: token_losses(name, batch) for batch in loader_of(clips, records, processor, task)}
    [packed] = loader_of(clips, records, processor, task, packing={"max_tokens": 3000})
    assert sorted(packed.info.keys) == sorted(record["id"] for record in records)
    expected = torch.cat([alone[key] for key in packed.info.keys])
    torch.testing.assert_close(token_losses(name, packed), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_a_resumed_run_with_workers_goes_on_to_the_same_clips(clips):
    names = ["even.mp4", "minute.mp4", "turned.mp4", "seconds.mp4"] * 3
    records = [chat(video=name, start=number / 4) for number, name in enumerate(names)]
    keys = {"evaluate": False, "packing": {"max_tokens": 400}, "batches_per_epoch": 6}
    with loader_of(clips, records, "qwen3", **keys) as first:
        steps = [(batch, first.state_dict()) for batch in first]
    with loader_of(clips, records, "qwen3", **keys, workers=2, processes=2) as second:
        second.load_state_dict(steps[1][1])
        rest = list(second)
        assert len(rest) == 4
        for batch, (expected, _) in zip(rest, steps[2:]):
            assert all(torch.equal(batch[name], expected[name]) for name in ("input_ids", "pixel_values_videos"))


def test_a_resume_notices_other_settings_of_the_processor(clips):
    records, processor = [chat(video="seconds.mp4")] * 2, video_processor_of("qwen3")
    state = loader_of(clips, records, processor, evaluate=False).state_dict()
    with pytest.raises(StateError, match=r"task\.video"):
        loader_of(clips, records, with_settings(processor, fps=1), evaluate=False).load_state_dict(state)


def test_a_stored_run_keeps_its_eight_frames(clips):
    records, keys = [chat(video="minute.mp4")] * 2, {"evaluate": False}
    state = loader_of(clips, records, "qwen3", {"video": {"frames": 8, "shrink_to_fit": False}}, **keys).state_dict()
    assert state["fingerprint"]["task.video"] == '{"frames": 8, "max_side": null, "tokens_per_second": null}'
    loader = loader_of(clips, records, "qwen3", **keys)
    loader.load_state_dict(state)
    assert numbers_in(next(iter(loader))) == [[0, 34, 68, 102, 136, 170, 204, 239]]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "frames"), [("qwen2.5", 4), ("qwen3", 4), ("smolvlm", 8)])
def test_preview_and_validate_show_a_video_chat(clips, name, frames, tmp_path):
    video_processor_of(name).save_pretrained(tmp_path / "processor")
    put(clips / "one.jsonl", json.dumps(chat(video="seconds.mp4")))
    config = {"task": {"type": "conversation", "video": {"frames": 8}}, "batch_size": 1}
    config |= {"processor": str(tmp_path / "processor"), "sources": str(clips / "one.jsonl")}
    put(tmp_path / "run.yaml", json.dumps(config))
    run("preview", tmp_path / "run.yaml", "--batches", "1", "--output", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") == frames
    [source] = run_json("validate", tmp_path / "run.yaml", "--deep")["deep"][0]["sources"]
    assert (source["accepted"], source["fields"]["used"]) == (1, ["mp4", "json[messages]", "json[video]"])
    assert source["tokens_per_image"]["most"] >= frames * 4


def test_a_pairs_clip_leaves_room_for_the_longer_answer_and_a_prompts_fits(clips):
    record, processor = {"prompt": "<video>\nWhat happens?", "video": "minute.mp4"}, video_processor_of("qwen3")
    pair = {**record, "chosen": "Bands. " * 30, "rejected": "Cats."}
    [batch] = loader_of(clips, [pair], "qwen3", {"type": "preference", "max_tokens": 400})
    answers = [ids[mask.bool()] for ids, mask in zip(batch["input_ids"], batch["completion_mask"])]
    assert [processor.tokenizer.decode(ids) for ids in answers] == [
        f"<|turn|>assistant\n{pair[side]}{END}\n" for side in ("chosen", "rejected")
    ]
    chosen, rejected = numbers_in(batch)
    assert (chosen, chosen[-1], batch["input_ids"].shape[1] <= 400) == (rejected, 239, True)

    [batch] = loader_of(clips, [record], "qwen3", {"prompts_only": True, "max_tokens": 400})
    assert batch["input_ids"].shape[1] in range(350, 401)


@pytest.mark.slow
def test_the_recipe_reads_llava_videos_layout_from_archives(tmp_path, monkeypatch):
    turns = [{"from": "human", "value": "<image>\nWhat happens?"}, {"from": "gpt", "value": ANSWER}]
    folder = tmp_path / "data" / "llava-video"
    put(folder / "a_processed.json", json.dumps([{"id": "0", "conversations": turns, "video": "academic/0.mp4"}]))
    with tarfile.open(folder / "a_videos_1.tar.gz", "w:gz") as tar:
        tar.add(put(tmp_path / "0.mp4", clip(300, fps=3)), "academic/0.mp4")
    monkeypatch.chdir(tmp_path)
    [batch] = Loader.from_config(
        ROOT / "configs" / "video-chats.yaml", processor=video_processor_of("qwen3"), workers=0
    )
    assert numbers_in(batch) == [np.linspace(0, 299, 128).round().tolist()]


@pytest.mark.models
def test_the_real_smolvlm2_is_fused_and_agrees(clips, caplog):
    from transformers import AutoProcessor

    caplog.set_level("INFO", "flamingo_data")
    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    names, about_html = ["even.mp4", "variable.mp4", "turned.mp4"], chat("What is <video> for? ")
    *batches, text = loader_of(clips, [*(chat(video=name) for name in names), about_html], processor)
    assert "videos run on the fused path" in caplog.text
    assert len(batches) == len(names)
    for batch, name in zip(batches, names):
        assert_same(batch, own_batch(processor, clips / name), processor)
        assert trained_texts(processor, batch["labels"][0]) == [f" {ANSWER}<end_of_utterance>"]
    assert "What is <video> for?" in processor.decode(text["input_ids"][0])
