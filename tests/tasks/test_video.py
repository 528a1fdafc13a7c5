"""The video task on single samples: samplers, images, captions and preference pairs."""

import json
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from flamingo_data.errors import ConfigError, Skip
from flamingo_data.media.buffers import BufferPool
from flamingo_data.runtime.tensors import finish
from flamingo_data.task import Sample
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video.sampling import cap_fps
from tests.support.clips import clip, encode, number_of, numbered_frame, numbers_of
from tests.support.shards import encode as encode_image
from tests.support.tokenizers import make_tokenizer

PNG = encode_image(Image.fromarray(numbered_frame(7)), "PNG")


def video_task(tokenizer=None, uint8=False, **options):
    options = {"type": "video", "size": [40, 40], "cfg": 0, **options}
    return make_task(options, TaskContext(tokenizer, uint8_images=uint8))


def sample(content=None, key=0, suffix="mp4", txt="a cat", training=True, rejected=None, **fields):
    members = {suffix: content or clip(), "json": json.dumps(fields).encode()}
    members |= {"txt": txt.encode()} if txt is not None else {}
    members |= {"rejected.mp4": rejected} if rejected else {}
    return Sample(str(key), members, training=training)


def batch_of(task, *samples):
    return finish(task.collate([task.prepare(each) for each in samples]), BufferPool())


def frames_of(task, one):
    return numbers_of(batch_of(task, one)["video"][0])


def skipped(task, one):
    with pytest.raises(Skip) as caught:
        task.prepare(one)
    return caught.value.reason


def test_a_batch_with_the_defaults():
    white = encode([np.full((48, 80, 3), 255 * (index > 7), np.uint8) for index in range(16)])
    batch = batch_of(make_task("video", TaskContext()), sample(white, training=False), sample(key=1, training=False))
    assert (batch["video"].shape, batch["video"].dtype) == ((2, 3, 16, 256, 256), torch.float32)
    assert (batch["video"].min(), batch["video"].max()) == (-1, 1)
    assert torch.equal(batch["first_frame"], batch["video"][:, :, 0])
    assert (batch["keys"], batch["file"], batch["text"]) == (["0", "1"], ["0.mp4", "1.mp4"], ["a cat"] * 2)
    assert "prompt_ids" not in batch


def test_uint8_batches_normalise_to_the_same_values():
    task = video_task(uint8=True)
    raw, usual = batch_of(task, sample()), batch_of(video_task(), sample())
    for name in ("video", "first_frame"):
        assert raw[name].dtype == torch.uint8
        torch.testing.assert_close(task.normalization(raw[name]), usual[name])


def test_window_is_evenly_spaced_with_both_ends():
    task = video_task(num_frames=4, frame_interval=3)
    assert frames_of(task, sample(clip(12))) == [0, 3, 7, 11]
    assert frames_of(task, sample(clip(6))) == [0, 1, 3, 5]
    assert frames_of(task, sample(clip(4))) == [0, 1, 2, 3]
    assert skipped(task, sample(clip(3))) == "too_short"


def test_every_window_can_be_drawn_including_the_last():
    task = video_task(num_frames=4, frame_interval=3)
    drawn = {tuple(frames_of(task, sample(clip(16), key))) for key in range(40)}
    assert drawn == {(start, start + 3, start + 7, start + 11) for start in range(5)}


def test_evaluation_takes_the_middle_window_and_the_first_caption():
    task = video_task(num_frames=4, cfg=1, flip_probability=1)
    batch = batch_of(task, *(sample(key=key, txt=None, training=False, cap=["a", "b"]) for key in range(5)))
    assert [numbers_of(video) for video in batch["video"]] == [[18, 19, 20, 21]] * 5
    assert batch["text"] == ["a"] * 5


def resampler(num_frames, **options):
    return video_task(sampler="resample", num_frames=num_frames, **{"min_num_frames": 1, **options})


def test_resample_steps_by_the_ratio_of_rates():
    assert frames_of(resampler(9), sample(clip(11, fps=30))) == [0, 1, 2, 3, 5, 6, 7, 8, 10]
    assert frames_of(resampler(5), sample(clip(3, fps=12), training=False)) == [0, 0, 1, 1, 2]
    # Ten frames give 0, 1, 2, 3, 5, 6, 7, 8. These are its runs of five.
    drawn = {tuple(frames_of(resampler(5), sample(clip(10, fps=30), key))) for key in range(30)}
    assert drawn == {(0, 1, 2, 3, 5), (1, 2, 3, 5, 6), (2, 3, 5, 6, 7), (3, 5, 6, 7, 8)}


def test_resample_leaves_a_nearly_equal_rate_alone():
    assert frames_of(resampler(29), sample(clip(29, fps=Fraction(24000, 1001)))) == list(range(29))


def test_resample_follows_the_times_of_a_variable_rate():
    data = clip(8, milliseconds=(0, 20, 40, 60, 101, 350, 380, 400))
    assert frames_of(resampler(5, train_fps=10), sample(data)) == [0, 4, 4, 4, 7]


def test_resample_drops_trims_and_pads_short_clips():
    short = clip(10, fps=30)
    assert skipped(resampler(9), sample(short)) == "too_short"
    assert skipped(resampler(9, drop_short_ratio=0, min_num_frames=6), sample(short)) == "too_short"
    batch = batch_of(resampler(11, drop_short_ratio=0), sample(short), sample(clip(11)))
    assert [numbers_of(video) for video in batch["video"]] == [[0, 1, 2, 3, 5, 5, 5, 5, 5], list(range(9))]
    assert batch["video_mask"].sum(1).tolist() == batch["num_frames"].tolist() == [5, 9]

    def is_kept(key, task=resampler(9, drop_short_ratio=0.25)):  # noqa: B008
        try:
            return bool(task.prepare(sample(short, key)))
        except Skip:
            return False

    assert 60 < sum(map(is_kept, range(100))) < 90


def test_short_clips_are_trimmed_then_padded():
    task = video_task(sampler="short_clip", num_frames=9)
    batch = batch_of(task, sample(clip(7)), sample(clip(9)))
    assert [numbers_of(video) for video in batch["video"]] == [[0, 1, 2, 3, 4, 4, 4, 4, 4], list(range(9))]
    assert batch["video_mask"].tolist() == [[True] * 5 + [False] * 4, [True] * 9]


def test_the_fps_cap_sets_the_interval_and_the_caption():
    fast = sample(clip(16, fps=60))
    batch = batch_of(video_task(num_frames=4, text_add_fps=True, fps_max=16), fast, sample(clip(4, fps=12)))
    assert [numbers_of(video) for video in batch["video"]] == [[0, 5, 10, 15], [0, 1, 2, 3]]
    assert (batch["text"], batch["fps"].tolist()) == (["a cat 15 FPS.", "a cat 12 FPS."], [15, 12])
    assert batch_of(video_task(num_frames=4, text_add_fps=True, fps_max=999), fast)["text"] == ["a cat"]
    assert cap_fps(60, 16) == (4, 15)
    assert cap_fps(math.nan, 16)[0] == 1


def test_cut_and_crop():
    task = video_task(num_frames=4, frame_interval=3)
    assert frames_of(task, sample(cut=[20, 32])) == [20, 23, 27, 31]
    assert frames_of(task, sample(cut=[20], num_frames=4)) == [20, 21, 22, 23]
    assert frames_of(task, sample(cut=[20], duration=0.25)) == [20, 21, 23, 25]
    assert frames_of(resampler(5), sample(clip(16, fps=30), cut=[10])) == [10, 11, 12, 13, 15]
    inset = np.zeros((96, 160, 3), np.uint8)
    inset[40:88, 70:150] = numbered_frame(341)
    assert frames_of(task, sample(encode([inset] * 4), crop=[70, 150, 40, 88])) == [341] * 4


@pytest.mark.parametrize(
    "fields",
    [
        {"cut": [99]},
        {"cut": "x"},
        {"cut": [-1]},
        {"crop": [0, 1]},
        {"crop": [9, 3, 0, 9]},
        {"cut": [1e999]},
        {"cap": {"en": "a"}},
    ],
)
def test_a_bad_field_is_a_skip(fields):
    assert skipped(video_task(), sample(txt=None, **{"cap": "a", **fields})) == "bad_field"


def test_frames_cover_the_size_and_flip_together():
    picture = np.zeros((48, 96, 3), np.uint8)
    picture[:, 24:48] = 255
    for probability, left in ((0, 1), (1, -1)):
        task = video_task(num_frames=2, size=24, flip_probability=probability)
        (video,) = batch_of(task, sample(encode([picture] * 2)))["video"]
        assert (video[..., 1:10].mean().round(), video[..., 14:].mean().round()) == (left, -left)


def test_a_rotated_clip_comes_upright():
    assert frames_of(video_task(num_frames=4), sample(clip(4, rotation=90))) == [0, 1, 2, 3]


def test_joint_training_gives_images_and_clips_the_same_fields():
    task = video_task(make_tokenizer(), use_img_num=4, max_tokens=8)
    from_clip, from_image = batch_of(task, sample(clip(16))), batch_of(task, sample(PNG, suffix="png"))
    assert numbers_of(from_clip["video"][0]) == [*range(16), 0, 5, 10, 15]
    assert numbers_of(from_image["video"][0]) == [7] * 20
    assert number_of((from_image["first_frame"][0].permute(1, 2, 0) + 1) * 127.5) == 7
    assert {k: np.shape(v) for k, v in from_clip.items()} == {k: np.shape(v) for k, v in from_image.items()}
    assert from_image["text"] == ["a cat"]
    assert from_clip["prompt_ids"].shape == from_clip["prompt_mask"].shape == (1, 5, 8)
    assert (from_clip["prompt_ids"] == from_clip["prompt_ids"][:, :1]).all()


def test_image2image_keeps_one_frame_unless_a_clip_shares_its_batch():
    task, image = video_task(num_frames=4, image_mode="image2image"), sample(PNG, suffix="png")
    assert batch_of(task, image)["video"].shape == (1, 3, 1, 40, 40)
    assert batch_of(task, image, sample())["video_mask"].sum(1).tolist() == [1, 4]


def test_one_caption_is_drawn_from_a_list():
    samples = [sample(PNG, key, "png", None, captions=["a", " ", "b", None, "c"]) for key in range(30)]
    assert set(batch_of(video_task(num_frames=1), *samples)["text"]) == {"a", "b", "c"}
    printed = [sample(PNG, key, "png", None, caption="['a' 'b']") for key in range(30)]
    assert set(batch_of(video_task(num_frames=1), *printed)["text"]) == {"a", "b"}
    assert batch_of(video_task(caption_field="long"), sample(long="a big cat"))["text"] == ["a big cat"]


def test_a_sample_without_caption_or_clip_is_skipped():
    assert skipped(video_task(), sample(txt=None)) == skipped(video_task(), sample(txt=" \n")) == "no_caption"
    assert skipped(video_task(cleaning="web"), sample(txt="IMG_1.jpg")) == "empty_caption"
    assert skipped(video_task(), sample(txt=None, cap="\ud83d")) == "invalid_text"
    assert skipped(video_task(), sample(suffix="wav")) == "no_video"
    assert batch_of(video_task(require_caption=False), sample(txt=None))["text"] == [""]


def test_a_shards_path_member_is_never_followed(tmp_path):
    (tmp_path / "a.mp4").write_bytes(clip())
    assert skipped(video_task(), sample(bytes(tmp_path / "a.mp4"), suffix="path", file="a.mp4")) == "no_video"


def test_lossy_cleaning_is_opt_in():
    one = sample(txt="A shipping container 集装箱 @bob")
    assert batch_of(video_task(), one)["text"] == ["A shipping container 集装箱 @bob"]
    assert batch_of(video_task(cleaning="web"), one)["text"] == ["a shipping container"]
    assert batch_of(video_task(cleaning="web", keep_chinese=True), one)["text"] == ["a shipping container 集装箱"]


def test_dropout_is_reproducible_and_independent_of_cleaning():
    samples = [sample(PNG, key, "png") for key in range(300)]
    tasks = [
        make_task({"type": "video", "num_frames": 1, "size": 8, "cleaning": level}, TaskContext())
        for level in ("none", "lower")
    ]
    plain, cleaned = (batch_of(task, *samples)["text"] for task in tasks)
    assert plain == cleaned
    assert 15 < plain.count("") < 45


def test_prompts_equal_each_tokenizers_own():
    tokenizers, text = [make_tokenizer(), make_tokenizer(bos=True)], "a photo of the cat and more"
    for cfg, expected in ((0, text), (1, "")):
        task = pickle.loads(pickle.dumps(video_task(tokenizers, max_tokens=[12, 4], cfg=cfg)))
        batch = batch_of(task, sample(txt=text))
        for index, (tokenizer, length) in enumerate(zip(tokenizers, (12, 4))):
            theirs = tokenizer([expected], padding="max_length", truncation=True, max_length=length)
            assert batch["prompt_ids"][index].tolist() == theirs["input_ids"]
            assert batch["prompt_mask"][index].tolist() == theirs["attention_mask"]


def test_a_special_token_in_a_caption_never_reaches_the_prompt():
    tokenizer = make_tokenizer()
    ids = batch_of(video_task(tokenizer), sample(txt="a<|endoftext|> cat"))["prompt_ids"]
    assert ids.shape == (1, 512)
    assert tokenizer.eos_token_id not in ids


def test_preference_pairs_share_their_window():
    task, rejected = video_task(num_frames=4, preference=True), clip(first=500)
    batch = batch_of(task, *(sample(key=key, rejected=rejected, score=0.75, score_rejected=0.25) for key in range(3)))
    for chosen, other in zip(batch["video"], batch["video_rejected"]):
        assert [number + 500 for number in numbers_of(chosen)] == numbers_of(other)
    assert (batch["score"].tolist(), batch["score_rejected"].tolist()) == ([0.75] * 3, [0.25] * 3)
    assert skipped(task, sample(score=1, score_rejected=0)) == "no_rejected"
    assert skipped(task, sample(rejected=rejected, score=1, score_rejected=math.nan)) == "no_score"
    assert skipped(task, sample(rejected=clip(3), score=1, score_rejected=0)) == "too_short"


def test_an_unused_rejected_clip_is_counted():
    one = sample(rejected=clip())
    video_task().prepare(one)
    assert one.notes == ["rejected_unused"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_frames": 4, "use_img_num": 5}, "only 4 frames"),
        ({"sampler": "resample"}, "every clip would be dropped"),
        ({"sampler": "resampel"}, "Did you mean 'resample'"),
        ({"train_fps": 24}, "no effect without sampler: resample"),
        ({"fps_max": 16}, "no effect without text_add_fps"),
        ({"text_add_fps": True}, "fps_max: 16"),
        ({"text_add_fps": True, "fps_max": 16, "frame_interval": 2}, "fps_max sets the interval"),
        ({"size": [1, 2, 3]}, r"\[height, width\]"),
        ({"max_tokens": [1, 2]}, "2 lengths for 0 tokenizers"),
        ({"cfg": 10}, "between 0 and 1"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        video_task(**options)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"cap": 1984}, "1984"),
        ({"cap": 0}, "0"),
        ({"cap": [math.nan, "a cat"]}, "a cat"),
        ({"captions": math.nan, "text": "a cat", "cut": math.nan, "crop": "", "num_frames": math.nan}, "a cat"),
    ],
)
def test_values_as_pandas_writes_them(fields, text):
    assert batch_of(video_task(), sample(txt=None, **fields))["text"] == [text]


@pytest.mark.parametrize(
    ("rate", "options", "fps", "true_fps"),
    [
        (Fraction(24000, 1001), {}, 23, 23.976),
        (60, {"num_frames": 4, "frame_interval": 3}, 20, 60 * 3 / 11),  # Frames 0, 3, 7 and 11.
        (60, {"num_frames": 40, "frame_interval": 3}, 20, 60),  # The clip has no more frames than that.
        (30, {"num_frames": 29, "sampler": "resample"}, 24, 24),
        (Fraction(24000, 1001), {"num_frames": 29, "sampler": "resample"}, 24, 23.976),
        (24, {"num_frames": 1}, 24, 0),
    ],
)
def test_true_fps_is_the_rate_of_the_delivered_frames(rate, options, fps, true_fps):
    batch = batch_of(video_task(**options), sample(clip(fps=rate)))
    assert (batch["fps"].item(), batch["true_fps"].item()) == (fps, pytest.approx(true_fps, abs=1e-3))
