"""Video through `Loader`: shards and manifests, skips, ranks and resume."""

import itertools
import json

import numpy as np
import pytest
import torch
from PIL import Image

from flamingo_data import Loader
from flamingo_data.errors import ConfigError, NoUsableDataError, StateError
from tests.support.clips import clip, numbers_of
from tests.support.commands import put
from tests.support.shards import encode, jpeg, write_shards

PLAIN = {"type": "video", "num_frames": 4, "size": 40}
BUCKETED = {
    "type": "video",
    "buckets": {"small": {1: [1, 4], 4: [1, 3], 8: [0.8, 2]}},
    "bucket_shapes": {"small": [[30, 50], [50, 30]]},
}
ROWS, FIRST_FRAME_STEP = 36, 20
CORRUPT, SHORT, MISSING, UNCAPTIONED = 4, 9, 14, 19
GOOD = [number for number in range(ROWS) if number not in (CORRUPT, SHORT, MISSING, UNCAPTIONED)]


def measures(number):
    frames = 2 if number == SHORT else (6, 12)[number % 2]
    return (frames, 80, 48) if number % 3 == 0 else (frames, 48, 80)


def members_of(number):
    members = {"mp4": clip(*measures(number), first=number * FIRST_FRAME_STEP), "txt": f"clip {number}"}
    if number == CORRUPT:
        members["mp4"] = members["mp4"][:900]
    members.pop({MISSING: "mp4", UNCAPTIONED: "txt"}.get(number), None)
    return members


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The same samples as shards and as a manifest."""
    folder = tmp_path_factory.mktemp("video")
    lines = ["path,text,num_frames,height,width,fps"]
    for number in range(ROWS):
        members = members_of(number)
        if "mp4" in members:
            put(folder / f"{number}.mp4", members["mp4"])
        lines.append(",".join(map(str, [f"{number}.mp4", members.get("txt", ""), *measures(number), 24])))
    return {
        "shards": {"shards": write_shards(folder, [9] * 4, members_of)},
        "manifest": {"manifest": put(folder / "clips.csv", "\n".join(lines)), "rows_per_shard": 9},
    }


def loader_of(source, task, **options):
    size = {} if "buckets" in task else {"batch_size": 2}
    return Loader(sources=[source], task=task, **{"workers": 0, "batches_per_epoch": 12, **size, **options})


def content(batches):
    return [(batch["keys"], batch["text"], batch["video"].shape, batch["video"].numpy().tobytes()) for batch in batches]


@pytest.mark.parametrize("kind", ["shards", "manifest"])
@pytest.mark.parametrize("task", [PLAIN, BUCKETED], ids=["plain", "bucketed"])
def test_evaluation_gives_each_good_sample_once_and_counts_the_rest(sources, kind, task):
    loader = loader_of(sources[kind], task, evaluate=True)
    rows = [row for batch in loader for row in zip(batch["keys"], batch["text"], batch["video"])]
    assert sorted(int(key) for key, _, _ in rows) == GOOD
    for key, text, video in rows:
        start = int(key) * FIRST_FRAME_STEP + (measures(int(key))[0] - video.shape[1]) // 2
        assert text == f"clip {int(key)}"
        if task is BUCKETED or int(key) % 3:  # A square crop cuts the bands off an upright clip.
            assert numbers_of(video) == list(range(start, start + video.shape[1]))
    missing, short = "no_video" if kind == "shards" else "missing_file", "too_short" if task is PLAIN else "no_bucket"
    assert loader.stats()["skipped"] == {"corrupt_video": 1, short: 1, missing: 1, "no_caption": 1}


@pytest.mark.parametrize("kind", ["shards", "manifest"])
def test_ranks_get_equally_many_full_batches_of_one_bucket_each(sources, kind):
    shapes = set()
    for rank in range(3):
        batches = list(loader_of(sources[kind], BUCKETED, rank=rank, world_size=3))
        assert len(batches) == 12
        for batch in batches:
            size, _, frames, height, width = batch["video"].shape
            assert size == {4: 3, 8: 2}[frames]
            assert {(int(key) % 2, int(key) % 3 == 0) for key in batch["keys"]} == {(frames == 8, height > width)}
            shapes.add((frames, height))
    assert len(shapes) == 4


@pytest.mark.parametrize("kind", ["shards", "manifest"])
def test_resume_with_buckets_is_exact_after_every_batch(sources, kind):
    options = {"rank": 1, "world_size": 2, "batches_per_epoch": 10}
    loader, whole, states = loader_of(sources[kind], BUCKETED, **options), [], []
    for batch in loader:
        whole += content([batch])
        states.append(json.dumps(loader.state_dict()))
    for done, state in enumerate(states[:-1], 1):
        resumed = loader_of(sources[kind], BUCKETED, **options)
        resumed.load_state_dict(json.loads(state))
        assert content(resumed) == whole[done:]


def test_workers_change_no_batch(sources, tokenizer):
    options = {"tokenizer": [tokenizer, tokenizer], "task": {**BUCKETED, "max_tokens": [8, 5]}}
    with loader_of(sources["manifest"], workers=2, **options) as threaded:
        batches, inline = list(threaded), list(loader_of(sources["manifest"], **options))
    assert content(batches) == content(inline)
    assert all(torch.equal(a["prompt_ids"][1], b["prompt_ids"][1]) for a, b in zip(batches, inline))


def test_windows_and_dropout_are_drawn_anew_in_each_pass(sources):
    loader = loader_of(sources["manifest"], {**PLAIN, "cfg": 0.5}, batch_size=1, batches_per_epoch=200)
    seen = [(batch["text"][0], numbers_of(batch["video"][0])[0]) for batch in loader if batch["keys"] == ["000001"]]
    assert {text for text, _ in seen} == {"", "clip 1"}
    assert len({start for _, start in seen}) > 1


def test_a_state_of_other_buckets_is_refused(sources):
    loader = loader_of(sources["shards"], BUCKETED)
    next(iter(loader))
    other = loader_of(sources["shards"], {**BUCKETED, "buckets": {"small": {4: [1, 2]}}})
    with pytest.raises(StateError, match="buckets"):
        other.load_state_dict(loader.state_dict())


@pytest.mark.parametrize("task", [PLAIN, BUCKETED], ids=["plain", "bucketed"])
def test_clips_that_all_fail_end_in_an_error_with_counts(tmp_path, task):
    put(tmp_path / "a.mp4", b"no clip")
    manifest = put(tmp_path / "m.csv", "path,text,num_frames,height,width,fps\n" + "a.mp4,x,6,48,80,24\n" * 10)
    with pytest.raises(NoUsableDataError, match="corrupt_video"):
        next(iter(loader_of({"manifest": manifest}, task)))


def test_the_error_for_short_clips_names_the_option(sources):
    with pytest.raises(NoUsableDataError, match="Lower num_frames"):
        next(iter(loader_of(sources["shards"], {**PLAIN, "num_frames": 99})))


def test_image_shards_mix_with_a_manifest_as_uint8(sources, tmp_path):
    images = {"shards": write_shards(tmp_path, [8], lambda number: {"jpg": jpeg(), "txt": "a photo"})}
    options = {"task": PLAIN, "batch_size": 4, "batches_per_epoch": 3, "workers": 0}
    raw = Loader(sources=[sources["manifest"], images], uint8_images=True, **options)
    usual = list(Loader(sources=[sources["manifest"], images], **options))
    for one, other in zip(raw, usual):
        torch.testing.assert_close(raw.normalize(one["video"]), other["video"])
    assert {name[-3:] for name in itertools.chain(*(batch["file"] for batch in usual))} == {"mp4", "jpg"}
    with pytest.raises(ConfigError, match="same size"):
        Loader(sources=[sources["manifest"], {**images, "task": {**PLAIN, "size": 32}}], **options)


def test_a_spreadsheet_of_preference_pairs_with_its_own_caption_column(tmp_path):
    put(tmp_path / "good.mp4", clip(4))
    put(tmp_path / "poor.MKV", clip(4, first=100, suffix="mkv"))
    text = "File;File Rejected;Score;Score Rejected;Long Caption\r\ngood.mp4;poor.MKV;0,75;0,25;['A cat', 'A pet']"
    task = {**PLAIN, "preference": True, "caption_field": "Long Caption"}
    (batch,) = loader_of({"manifest": put(tmp_path / "pairs.csv", text)}, task, evaluate=True)
    assert (numbers_of(batch["video"][0])[0], numbers_of(batch["video_rejected"][0])[0]) == (0, 100)
    assert (batch["text"], batch["score"].item(), batch["score_rejected"].item()) == (["A cat"], 0.75, 0.25)


@pytest.mark.parametrize("task", [PLAIN, BUCKETED], ids=["plain", "bucketed"])
@pytest.mark.parametrize("measures", ["48,80", ","], ids=["stated", "measured"])
def test_guesses_and_cuts_are_counted_once(tmp_path, tokenizer, task, measures):
    put(tmp_path / "deep.png", encode(Image.fromarray(np.full((48, 80), 900, np.uint16)), "PNG"))
    put(tmp_path / "plain.jpg", jpeg(size=(80, 48)))
    rows = [f"{file},{text},{measures}" for file in ("deep.png", "plain.jpg") for text in ("cat", "cat", "cat " * 30)]
    source = {"manifest": put(tmp_path / "rows.csv", "\n".join(["file,text,height,width", *rows]))}
    list(loader := loader_of(source, {**task, "max_tokens": 12}, tokenizer=tokenizer, evaluate=True))
    assert (loader.stats()["delivered"], loader.stats()["notes"]) == (6, {"range_guessed": 3, "truncated": 2})
