import io
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.media.buffers import BufferPool
from flamingo_data.runtime.tensors import finish
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext
from flamingo_data.task import Sample
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video.footage import Footage, FootageFile
from tests.support.clips import clip, numbered_frame, numbers_of
from tests.support.clips import encode as encode_clip
from tests.support.shards import encode, write_tar

SMALL = {"small": [[30, 50], [40, 40], [50, 30]]}


def bucketed(buckets, **options):
    return make_task({"type": "video", "buckets": buckets, **options}, TaskContext())


def row(frames, height, width, key=0, content=b"never opened", training=True):
    fields = {"file": "a.mp4", "num_frames": frames, "height": height, "width": width, "fps": 24, "text": "a cat"}
    return Sample(str(key), {"mp4": content, "json": json.dumps(fields).encode()}, training=training)


def bucket_of(task, sample):
    try:
        return tuple(task.bucket(task.prepare(sample))[0])
    except Skip as skip:
        return skip.reason


def batch_of(task, **members):
    unfinished = task.prepare(Sample("0", {"txt": b"a cat", **members}))
    return finish(task.collate([task.finish(unfinished)]), BufferPool())


@pytest.mark.parametrize(
    ("measures", "expected"),
    [
        ((200, 1080, 1920), (16, 720, 1280, 1)),
        ((200, 720, 1024), (16, 784, 1176, 1)),  # Exactly 0.8 of the budget.
        ((200, 720, 1023), (32, 262, 392, 2)),
        ((64, 240, 426), (32, 240, 426, 2)),  # Exactly t x interval frames.
        ((63, 426, 240), (16, 426, 240, 4)),
        ((1, 2000, 2000), (1, 320, 320, 9)),
        ((31, 240, 426), "no_bucket"),
        ((64, 200, 400), "no_bucket"),
    ],
)
def test_the_largest_bucket_that_fits_wins(measures, expected):
    task = bucketed({"240p": {1: [1, 9], 16: [1, 4], 32: [1, 2]}, "720p": {16: [1, 1]}}, frame_interval=2)
    assert bucket_of(task, row(*measures)) == expected


@pytest.mark.parametrize(
    ("name", "shape"),
    [(256, (256, 256)), ("360p", (360, 640)), ("512", (512, 512)), ("480p", (480, 854)), ("1080p", (1920, 1080))],
)
def test_each_resolution_lists_its_usual_shape(name, shape):
    assert bucket_of(bucketed({name: {"8": [1, 1]}}), row(8, *shape)) == (8, *shape, 1)


def test_shapes_can_suit_an_autoencoder():
    assert bucket_of(bucketed({"480p": {8: [1, 1]}}, bucket_multiple=16), row(8, 480, 854)) == (8, 480, 848, 1)


def test_probabilities_gate_the_length_then_the_resolution():
    task = bucketed({"512": {32: [[0.5, 0.4], 1], 16: [1, 2]}, "256": {32: [0.5, 3], 16: [0, None]}})
    drawn = [bucket_of(task, row(40, 512, 512, key)) for key in range(2000)]
    shares = {bucket: count / 2000 for bucket, count in Counter(drawn).items()}
    expected = {(32, 512, 512, 1): 0.2, (16, 512, 512, 2): 0.6, (32, 256, 256, 3): 0.1, "bucket_declined": 0.1}
    assert shares == pytest.approx(expected, abs=0.03)
    assert drawn[:50] == [bucket_of(task, row(40, 512, 512, key)) for key in range(50)]
    assert {bucket_of(task, row(40, 512, 512, key, training=False)) for key in range(50)} == {(32, 512, 512, 1)}


def test_a_clip_is_measured_upright_and_comes_at_its_buckets_size():
    task = bucketed({"small": {4: [1, 2]}}, bucket_shapes=SMALL, frame_interval=3, cfg=0)
    batch = batch_of(task, mp4=clip(12, fps=25, rotation=90), json=b'{"height": 1, "width": 1}')
    assert (batch["video"].shape, numbers_of(batch["video"][0])) == ((1, 3, 4, 30, 50), [0, 3, 7, 11])
    measures = [batch[name].item() for name in ("num_frames", "height", "width", "ar", "fps")]
    assert measures == pytest.approx([4, 30, 50, 0.6, 8])
    assert batch["video_mask"].all()


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ({"frames": 4, "fps": 12}, [0, 1, 2, 3]),
        ({"frames": 8, "fps": 24}, [0, 2, 4, 6]),
        ({"frames": 25, "fps": 60}, None),
        ({"frames": 26, "fps": 60}, [0, 5, 10, 15, 20, 25]),
        ({"frames": 5, "milliseconds": (0, 10, 20, 200, 400)}, [0, 2, 2, 3, 3, 4]),
    ],
)
def test_resampled_clips_of_any_rate_fill_a_bucket_by_their_duration(content, numbers):
    task = bucketed({"small": {4: [1, 2], 6: [1, 2]}}, bucket_shapes=SMALL, sampler="resample", train_fps=12)
    batch = batch_of(task, mp4=clip(**content))
    got = numbers_of(batch["video"][0])
    assert got == numbers if numbers else got in ([0, 5, 10, 15], [5, 10, 15, 20])
    assert batch["fps"].item() == batch["true_fps"].item() == 12


def test_a_row_tells_its_resampled_length_and_a_short_clip_is_no_image():
    task = bucketed({"small": {1: [1, 9], 4: [1, 2], 6: [1, 1]}}, bucket_shapes=SMALL, sampler="resample", train_fps=12)
    assert [bucket_of(task, row(frames, 40, 40))[0] for frames in (11, 10, 7, 1)] == [6, 4, 4, 1]
    assert bucket_of(task, row(2, 40, 40)) == "no_bucket"


def test_an_image_comes_as_one_frame_and_heeds_dropout():
    task = bucketed({"small": {1: [1, 2]}}, bucket_shapes=SMALL, cfg=1)
    batch = batch_of(task, jpg=encode(Image.fromarray(numbered_frame(7, 100, 60))))
    assert (batch["video"].shape, numbers_of(batch["video"][0])) == ((1, 3, 1, 50, 30), [7])
    assert (batch["fps"].item(), batch["text"]) == (120, [""])


def test_an_image_is_measured_upright_and_a_damaged_one_gets_no_bucket():
    task, exif = bucketed({"small": {1: [1, 2]}}, bucket_shapes=SMALL), Image.Exif()
    exif[0x0112] = 6  # Stored on its side.
    Image.fromarray(numbered_frame(7, 60, 100)).save(file := io.BytesIO(), "JPEG", exif=exif)
    whole, cut = (Sample("0", {"txt": b"a", "jpg": file.getvalue()[:end]}) for end in (None, -100))
    assert (bucket_of(task, whole), bucket_of(task, cut)) == ((1, 50, 30, 2), "corrupt_image")
    assert Footage(FootageFile.of(cut), {}, cut.limits).measure()[1:3] == (100, 60)  # The header is enough for that.


def test_another_process_can_finish_an_example_and_is_sent_no_clip(tmp_path):
    data = encode_clip(list(np.random.default_rng(0).integers(0, 256, (24, 48, 80, 3), np.uint8)))
    shard = write_tar(tmp_path / "0.tar", [("a.mp4", data), ("a.txt", "a cat")])
    [record] = TarSource([str(shard)]).read(0, 0, ReadContext(Limits()))
    task = bucketed({"small": {4: [1, 2]}}, bucket_shapes=SMALL, flip_probability=0.5)
    unfinished = task.prepare(Sample(record.key, record.read()))
    sent = pickle.dumps(unfinished)
    assert len(sent) < len(data) / 5

    buffers = []
    finished = pickle.loads(pickle.dumps(task)).finish(pickle.loads(sent))
    outline = pickle.dumps(finished, 5, buffer_callback=buffers.append)
    assert (len(outline) < 1000, [buffer.raw().nbytes for buffer in buffers]) == (True, [3 * 4 * 30 * 50])
    examples = [pickle.loads(outline, buffers=buffers), task.finish(unfinished)]
    assert torch.equal(*finish(task.collate(examples), BufferPool())["video"])


@pytest.mark.parametrize(("stated", "reason"), [((99, 48, 80), "too_short"), ((12, 80, 48), "bad_field")])
def test_a_row_that_misstates_its_clip_is_skipped(stated, reason):
    task = bucketed({"small": {4: [1, 2], 16: [1, 1]}}, bucket_shapes=SMALL)
    with pytest.raises(Skip, match=reason):
        task.finish(task.prepare(row(*stated, content=clip(12))))


@pytest.mark.parametrize(
    ("buckets", "options", "message"),
    [
        ({"240": {16: [1, 1]}}, {}, "Did you mean '240p'"),
        ({"240p": {16: 1}}, {}, r"buckets.240p.16 must be \[probability, batch size\]"),
        ({"240p": {16: [8, 1.0]}}, {}, "between 0 and 1"),
        ({"240p": {16: [1, None]}}, {}, "batch size of buckets.240p.16"),
        ({"240p": {16: [0, None]}}, {}, "accepts nothing"),
        ({"240p": {16: [1, 1]}}, {"size": 256}, "size has no effect with buckets"),
        ({"240p": {16: [1, 1]}}, {"sampler": "short_clip"}, "sampler: window"),
        ({"240p": {16: [1, 1]}}, {"sampler": "resample", "min_num_frames": 5}, "no effect with buckets"),
        ({"a": {16: [1, 1]}}, {"bucket_shapes": {"a": [30, 50]}}, r"bucket_shapes.a\[0\] must be \[height, width\]"),
    ],
)
def test_wrong_buckets_are_refused(buckets, options, message):
    with pytest.raises(ConfigError, match=message):
        bucketed(buckets, **options)
