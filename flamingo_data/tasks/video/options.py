"""The options of the `video` task, and which of them go together."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Optional, Union

from pydantic import Field

from flamingo_data.common.checks import Count, Flag, NonNegative, Number, Positive, Probability, Text, checked
from flamingo_data.errors import ConfigError
from flamingo_data.media.video import load_av
from flamingo_data.task import Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video.buckets import Buckets, FrameSize, Shapes, Table
from flamingo_data.tasks.video.prompts import Captions, Tokenizers
from flamingo_data.tasks.video.sampling import Resample, Sampler, ShortClip, Window, trimmed
from flamingo_data.tasks.video.task import BucketedVideoTask, VideoTask
from flamingo_data.text.cleaning import Level, clean_text


@checked
def make_video_task(
    context: TaskContext,
    *,
    num_frames: Optional[Count] = None,
    size: Union[Count, FrameSize, None] = None,
    sampler: Literal["window", "resample", "short_clip"] = "window",
    frame_interval: Optional[Count] = 1,
    text_add_fps: Flag = False,
    fps_max: Optional[Annotated[Number, Field(ge=1)]] = None,
    train_fps: Optional[Positive] = None,
    drop_short_ratio: Optional[Probability] = None,
    min_num_frames: Optional[Count] = None,
    buckets: Optional[Table] = None,
    bucket_shapes: Optional[Shapes] = None,
    bucket_multiple: Optional[Count] = None,
    image_mode: Optional[Literal["image2video", "image2image"]] = None,
    use_img_num: NonNegative = 0,
    flip_probability: Probability = 0.0,
    preference: Flag = False,
    caption_field: Optional[Text] = None,
    require_caption: Flag = True,
    cleaning: Level = "none",
    keep: Text = "",
    keep_chinese: Flag = False,
    cfg: Probability = 0.1,
    max_tokens: Union[Count, list[Optional[Count]], None] = None,
) -> Task:
    """See docs/reference/video.md. Options that default to None are refused where they would have no effect."""
    load_av()
    clean_text("", cleaning)  # A missing extra should show now, not in a worker.
    if cleaning != "canonicalize":
        _refuse("without cleaning: canonicalize", keep=keep or None)
    captions = Captions(caption_field, require_caption, cleaning, keep, keep_chinese)
    tokenizers = Tokenizers(context.tokenizer, max_tokens)
    shared = captions, tokenizers, use_img_num, cfg, flip_probability, preference, context.uint8_images

    frames, stride = num_frames or 16, None if frame_interval == 1 else frame_interval
    resampling = _given(train_fps=train_fps, drop_short_ratio=drop_short_ratio, min_num_frames=min_num_frames)
    chosen: Sampler
    if sampler == Resample.name:
        _refuse("with sampler: resample", frame_interval=stride, text_add_fps=text_add_fps, fps_max=fps_max)
        if buckets is not None:
            _refuse("with buckets", drop_short_ratio=drop_short_ratio, min_num_frames=min_num_frames)
            resampling["min_num_frames"] = 1
        chosen = Resample(frames, **resampling)
    else:
        _refuse("without sampler: resample", **resampling)
        if not text_add_fps:
            _refuse("without text_add_fps: true", fps_max=fps_max)
        else:
            _refuse("with text_add_fps, where fps_max sets the interval", frame_interval=stride)
            if fps_max is None:
                raise ConfigError("text_add_fps needs a cap on the frame rate. Add one, such as fps_max: 16.")
        chosen = (ShortClip if sampler == ShortClip.name else Window)(frames, stride or 1, fps_max)

    task: Task
    if buckets is None:
        _refuse("without buckets", bucket_shapes=bucket_shapes, bucket_multiple=bucket_multiple)
        sides = size if isinstance(size, tuple) else (size or 256, size or 256)
        longest = trimmed(frames) if sampler == Resample.name else frames
        task = VideoTask(*shared, chosen, sides, 1 if image_mode == "image2image" else longest)
    else:
        _refuse("with buckets", num_frames=num_frames, size=size, image_mode=image_mode)
        if sampler == ShortClip.name:
            raise ConfigError("Buckets pad no short clips. Add a shorter bucket, and use sampler: window or resample.")
        table = Buckets(buckets, bucket_shapes or {}, bucket_multiple or 2)
        task, frames = BucketedVideoTask(*shared, chosen, table), table.fewest_video_frames
    if use_img_num > frames:
        raise ConfigError(f"use_img_num is {use_img_num}, but a clip may have only {frames} frames. Lower it.")
    return task


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value is not False}


def _refuse(where: str, **options: Any) -> None:
    if name := next(iter(_given(**options)), None):
        raise ConfigError(f"{name} has no effect {where}. Remove it.")
