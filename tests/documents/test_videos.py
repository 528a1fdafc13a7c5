"""A video in any form that data sets give it, with the bounds and wishes of its record."""

import base64
import io
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from tests.support.clips import clip, numbered_frame
from tests.support.shards import encode
from tests.support.video_chats import chat, loader_of, numbers_in, seconds_in, video_processor_of
from tests.support.vlms import IMAGE, VIDEO, shard_of

pytest.importorskip("transformers", minversion="5")
FRAMES = [f"frames/f{number}.png" for number in range(12)]
TWELVE, TEN_TO_FOURTEEN = list(range(12)), [40, 42, 44, 46, 49, 51, 53, 55]


def still(number):
    return encode(Image.fromarray(numbered_frame(number)), "PNG")


def animation(kind, first=0):
    file, frames = io.BytesIO(), [Image.fromarray(numbered_frame(first + number)) for number in range(12)]
    frames[0].save(file, kind, save_all=True, append_images=frames[1:], duration=500, lossless=True)
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    (folder / "frames").mkdir()
    files = {name: still(number) for number, name in enumerate(FRAMES)} | {
        "frames/notes.txt": b"",
        "one.png": still(99),
    }
    files |= {f"moving.{kind}": animation(kind) for kind in ("gif", "webp", "png")} | {"more.gif": animation("gif", 20)}
    files |= {f"minute.{suffix}": clip(240, fps=4, suffix=suffix) for suffix in ("mp4", "mkv", "avi")}
    for name, data in {**files, "twelve.mp4": clip(12, fps=2)}.items():
        (folder / name).write_bytes(data)
    return folder


def part(video, **keys):
    return {**VIDEO, "video": video, **keys}


def llava(question, **fields):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "Bands."}], **fields}


def assert_shown(folder, cases):
    """Each record with the numbers in the frames of its clips, or the reason for which it is skipped."""
    records = [{**record, "id": number} for number, (record, _) in enumerate(cases)]
    loader = loader_of(folder, records, "qwen3")
    batches = {int(batch.info.keys[0]): batch for batch in loader}
    reasons = [shown for _, shown in cases if isinstance(shown, str)]
    assert loader.stats()["skipped"] == {reason: reasons.count(reason) for reason in reasons}
    expected = {number: shown for number, (_, shown) in enumerate(cases) if not isinstance(shown, str)}
    assert {number: numbers_in(batch) for number, batch in batches.items()} == expected
    return list(batches.values())


def test_a_video_in_every_form(folder):
    forms = ["twelve.mp4", FRAMES, "frames", "frames/", "moving.gif", "moving.webp", "moving.png"]
    records = [each for form in forms for each in (chat(video=form), chat(videos=[form]), chat(part(form)))]
    records += [llava("<image>\nWhat happens?", video=form) for form in forms]
    records += [
        chat(part(FRAMES), video=FRAMES),
        chat(videos=FRAMES),
        chat(images=FRAMES),
        chat(part([f"file://{folder}/{name}" for name in FRAMES])),
        chat(video=[base64.b64encode(still(number)).decode() for number in range(12)]),
        {"video": FRAMES, "caption": "Bands."},
    ]
    batches = assert_shown(folder, [(record, [TWELVE]) for record in records])
    assert not any("pixel_values" in batch for batch in batches)
    assert {tuple(seconds_in(batch, video_processor_of("qwen3"))) for batch in batches} == {
        (0.2, 1.2, 2.2, 3.2, 4.2, 5.2)
    }


def test_frames_are_told_from_images_and_from_other_videos(folder):
    later = list(range(20, 32))
    batches = assert_shown(
        folder,
        [
            (chat(IMAGE, VIDEO, video=FRAMES, images=["one.png"]), [TWELVE]),
            (chat(IMAGE, VIDEO, images=["one.png"], video=FRAMES), [TWELVE]),
            (chat(IMAGE, VIDEO, image="one.png", video="moving.gif"), [TWELVE]),
            (chat(VIDEO, VIDEO, videos=["moving.gif", "more.gif"]), [TWELVE, later]),
            (chat(VIDEO, VIDEO, videos=["twelve.mp4", "more.gif"]), [TWELVE, later]),
            (chat(VIDEO, VIDEO, videos=[FRAMES[:2], FRAMES[4:8]]), [[0, 1], [4, 5, 6, 7]]),
            (chat(video="one.png"), [[99, 99]]),
            (chat(image="one.png"), "video_count_mismatch"),
            (chat(video=[*FRAMES, "gone.png"]), "missing_file"),
            (chat(part([*FRAMES, "../outside.png"])), "outside_media_root"),
        ],
    )
    assert [len(batch.get("image_grid_thw", ())) for batch in batches] == [1, 1, 1, 0, 0, 0, 0]


def test_frames_in_tars_and_parquet(tmp_path):
    members = {f"{number}.png": still(number) for number in range(12)}
    samples = [
        {"json": chat(video=FRAMES), **members},
        {"json": chat(part(list(members))), **members},
        {"json": chat(), **members},
        {"json": chat(video="clips/a.gif"), "gif": animation("gif")},
        {"json": chat(), "gif": animation("gif")},
    ]
    row = {"messages": [json.dumps(chat()["messages"])]}
    pq.write_table(pa.table({**row, "video": [list(members.values())]}), tmp_path / "flat.parquet")
    pq.write_table(pa.table({**row, "videos": [[list(members.values())]]}), tmp_path / "nested.parquet")
    keys = {"task": "conversation", "processor": video_processor_of("qwen3"), "batch_size": 1, "workers": 0}
    for shards, count in (shard_of(tmp_path / "tars", *samples), 5), (str(tmp_path / "*.parquet"), 2):
        batches = list(Loader(sources=shards, evaluate=True, **keys))
        assert list(map(numbers_in, batches)) == [[TWELVE]] * count
        assert not any("pixel_values" in batch for batch in batches)


def test_bounds_are_honoured(folder):
    stretches = [
        *(chat(part(f"minute.{suffix}", video_start=10, video_end=14)) for suffix in ("mp4", "mkv", "avi")),
        chat(video="minute.mp4", start=10, end=14.0),
        chat(video="minute.mp4", start_time="00:00:10", end_time="0:14.0"),
        chat(video="minute.mp4", start_sec=10, end_sec=14, timestamp="2024-01-01"),
        chat(videos=["minute.mp4"], video_start=["10"], video_end=[14], fps=30),
        chat(part("minute.mp4", video_start=10), end=14),
        chat(video={"path": "minute.mp4", "start": 10, "end": 14}),
    ]
    batches = assert_shown(
        folder,
        [
            *((record, [TEN_TO_FOURTEEN]) for record in stretches),
            (chat(video="minute.mp4", start=59, end=70), [[236, 237, 238, 239]]),
            (chat(video="twelve.mp4", start=None, end=""), [TWELVE]),
            (chat(video="moving.gif", start=1, end=3), [[2, 3, 4, 5]]),
            (chat(video=FRAMES, sample_fps=1, start=8), [[8, 9, 10, 11]]),
            (chat(VIDEO, VIDEO, videos=["twelve.mp4"] * 2, start=[0, 4], end=[2, 6]), [[0, 1, 2, 3], [8, 9, 10, 11]]),
            (chat(video="minute.mp4", start=61), "bad_field"),
            (chat(video="frames", start=2), "bad_field"),
            (chat(video="minute.mkv", start=61), "bad_field"),
            (chat(video="minute.mp4", start=14, end=10), "bad_field"),
            (chat(video="minute.mp4", start="2021-03-04"), "bad_field"),
        ],
    )
    for batch in batches[: len(stretches)]:
        assert seconds_in(batch, video_processor_of("qwen3")) == [10.2, 11.2, 12.5, 13.5]


@pytest.mark.parametrize(
    "record", [chat(VIDEO, VIDEO, videos=["twelve.mp4"] * 2, start=1), chat(part("twelve.mp4", video_start=2), start=1)]
)
def test_bounds_that_are_ambiguous_are_refused_unless_ignored(folder, record):
    with pytest.raises(ConfigError, match="start"):
        loader_of(folder, [record], "qwen3")
    assert len(list(loader_of(folder, [record], "qwen3", source={"ignore": ["start"]}))) == 1


@pytest.mark.parametrize("bounds", [{"start_frame": 2}, {"timestamp": [1, 2.5]}])
def test_bounds_of_another_form_are_reported(folder, bounds):
    with pytest.raises(ConfigError, match="the bounds of a video"):
        loader_of(folder, [chat(video="twelve.mp4", **bounds)], "qwen3")


def test_folders_of_frames_are_looked_for_like_any_file(tmp_path):
    (tmp_path / "media/frames").mkdir(parents=True)
    rows, source = [chat(video="v1")], {"media_root": str(tmp_path / "media")}
    with pytest.raises(ConfigError, match="media_root has none of the files"):
        loader_of(tmp_path, rows, "qwen3", source=source)
    with zipfile.ZipFile(tmp_path / "media/frames/part.zip", "w") as archive:
        for number in TWELVE:
            archive.writestr(f"v1/{number}.png", still(number))
    assert list(map(numbers_in, loader_of(tmp_path, rows, "qwen3", source=source))) == [[TWELVE]]


def test_a_parts_other_keys_are_honoured(folder):
    assert_shown(
        folder,
        [
            (chat(part("minute.mp4", fps=0.1)), [[0, 48, 96, 143, 191, 239]]),
            (chat(part("minute.mp4", nframes=4.0)), [[0, 79, 159, 239]]),
            (chat(part("minute.mp4", max_frames=2)), [[0, 239]]),
            (chat(part("minute.mp4", video_end=2, min_frames=8)), [list(range(8))]),
            (chat(part(FRAMES, sample_fps=6, fps=2)), [[0, 4, 7, 11]]),
            (chat(part("minute.mp4", fps=-1)), "bad_field"),
            (chat(part("minute.mp4", nframes=10**9)), "bad_field"),
            (chat(part("minute.mp4", resized_height=32)), "bad_field"),
        ],
    )
    sizes = [{"max_pixels": 2400}, {"min_pixels": 9000}, {"total_pixels": 6 * 2400}]
    records = [chat(part("twelve.mp4", **keys)) for keys in (*sizes, {"resized_height": 60, "resized_width": 34})]
    grids = [batch["video_grid_thw"].tolist() for batch in loader_of(folder, records, "qwen3")]
    assert grids == [[[6, 4, 6]], [[6, 10, 16]], [[6, 4, 6]], [[6, 8, 4]]]
    [batch] = loader_of(folder, [chat(part(FRAMES[:4], sample_fps=0.5))], "qwen3")
    assert seconds_in(batch, video_processor_of("qwen3")) == [1.0, 5.0]
