"""The `video` task: clips and images with captions, for text-to-video training."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import ConfigError
from flamingo_data.media.video import load_av
from flamingo_data.task import Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video.buckets import Buckets, frame_size
from flamingo_data.tasks.video.prompts import Captions, Tokenizers
from flamingo_data.tasks.video.sampling import Resample, Sampler, ShortClip, Window, trimmed
from flamingo_data.tasks.video.task import BucketedVideoTask, Settings, VideoTask
from flamingo_data.text.cleaning import LEVELS, clean_text

__all__ = ["make_video_task"]


def make_video_task(
    context: TaskContext,
    *,
    num_frames: int | None = None,
    size: int | Sequence[int] | None = None,
    sampler: str = "window",
    frame_interval: int = 1,
    text_add_fps: bool = False,
    fps_max: float | None = None,
    train_fps: float | None = None,
    drop_short_ratio: float | None = None,
    min_num_frames: int | None = None,
    buckets: Mapping[Any, Any] | None = None,
    bucket_shapes: Mapping[Any, Any] | None = None,
    bucket_multiple: int | None = None,
    image_mode: str | None = None,
    use_img_num: int = 0,
    flip_probability: float = 0.0,
    preference: bool = False,
    caption_field: str | None = None,
    require_caption: bool = True,
    cleaning: str = "none",
    keep: str = "",
    keep_chinese: bool = False,
    cfg: float = 0.1,
    max_tokens: int | Sequence[int] | None = None,
) -> Task:
    """docs/video.md explains the options. Those that default to None are refused where they would have no effect."""
    load_av()
    settings = Settings(
        checks.whole_number("use_img_num", use_img_num, 0),
        checks.probability("cfg", cfg),
        checks.probability("flip_probability", flip_probability),
        checks.flag("preference", preference),
    )
    captions = _captions(caption_field, require_caption, cleaning, keep, keep_chinese)
    shared = settings, captions, Tokenizers(context.tokenizer, max_tokens), context.uint8_images

    frames = checks.whole_number("num_frames", _default(num_frames, 16))
    stride = None if frame_interval == 1 else frame_interval
    chosen: Sampler
    if checks.choice("sampler", sampler, [Window.name, Resample.name, ShortClip.name]) == Resample.name:
        _refuse("with sampler: resample", frame_interval=stride, text_add_fps=text_add_fps, fps_max=fps_max)
        chosen = _resample(frames, train_fps, drop_short_ratio, min_num_frames)
    else:
        where = "without sampler: resample"
        _refuse(where, train_fps=train_fps, drop_short_ratio=drop_short_ratio, min_num_frames=min_num_frames)
        chosen = _window(ShortClip if sampler == ShortClip.name else Window, frames, stride, text_add_fps, fps_max)

    task: Task
    if buckets is None:
        _refuse("without buckets", bucket_shapes=bucket_shapes, bucket_multiple=bucket_multiple)
        mode = checks.choice("image_mode", _default(image_mode, "image2video"), ["image2video", "image2image"])
        task = VideoTask(chosen, frame_size("size", _default(size, 256)), mode == "image2video", *shared)
    else:
        _refuse("with buckets", num_frames=num_frames, size=size, image_mode=image_mode)
        if type(chosen) is not Window:
            raise ConfigError(f"Buckets take their frames with sampler: window, not {sampler}. Remove the option.")
        table = Buckets(buckets, bucket_shapes, checks.whole_number("bucket_multiple", _default(bucket_multiple, 2)))
        task, frames = BucketedVideoTask(chosen, table, *shared), table.fewest_video_frames
    if settings.use_img_num > frames:
        raise ConfigError(f"use_img_num is {use_img_num}, but a clip may have only {frames} frames. Lower it.")
    return task


def _captions(field: Any, required: Any, cleaning: Any, keep: Any, keep_chinese: Any) -> Captions:
    captions = Captions(
        None if field is None else checks.string("caption_field", field),
        checks.flag("require_caption", required),
        checks.choice("cleaning", cleaning, LEVELS),
        checks.string("keep", keep),
        checks.flag("keep_chinese", keep_chinese),
    )
    if cleaning != "canonicalize":
        _refuse("without cleaning: canonicalize", keep=keep or None)
    clean_text("", cleaning)  # A missing extra should show now, not in a worker.
    return captions


def _window(kind: type[Window], frames: int, interval: Any, text_add_fps: Any, fps_max: Any) -> Window:
    if not checks.flag("text_add_fps", text_add_fps):
        _refuse("without text_add_fps: true", fps_max=fps_max)
        return kind(frames, checks.whole_number("frame_interval", _default(interval, 1)))
    _refuse("with text_add_fps, where fps_max sets the interval", frame_interval=interval)
    if fps_max is None:
        raise ConfigError("text_add_fps needs a cap on the frame rate. Add one, such as fps_max: 16.")
    return kind(frames, fps_max=checks.number("fps_max", fps_max, least=1))


def _resample(frames: int, train_fps: Any, drop_short_ratio: Any, min_num_frames: Any) -> Resample:
    sampler = Resample(
        frames,
        checks.positive("train_fps", _default(train_fps, Resample.train_fps)),
        checks.probability("drop_short_ratio", _default(drop_short_ratio, Resample.drop_short_ratio)),
        checks.whole_number("min_num_frames", _default(min_num_frames, Resample.min_num_frames)),
    )
    if trimmed(frames) < sampler.min_num_frames:
        raise ConfigError(
            f"num_frames: {frames} is trimmed to {trimmed(frames)} (4k + 1), below min_num_frames: "
            f"{sampler.min_num_frames}, so every clip would be dropped. Raise num_frames or lower min_num_frames."
        )
    return sampler


def _default(value: Any, default: Any) -> Any:
    return default if value is None else value


def _refuse(where: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise ConfigError(f"{name} has no effect {where}. Remove it.")
