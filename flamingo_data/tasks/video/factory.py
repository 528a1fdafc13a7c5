"""Builds the `video` task from its options."""

from __future__ import annotations

from typing import Any

from flamingo_data.errors import ConfigError
from flamingo_data.media.video.clip import load_av
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video.buckets import Buckets
from flamingo_data.tasks.video.options import BUCKET_MULTIPLE, NUM_FRAMES, RESAMPLING_OPTIONS, SIZE, VideoTaskOptions
from flamingo_data.tasks.video.prompts import Captions, Tokenizers
from flamingo_data.tasks.video.sampling import ResampleSampler, Sampler, ShortClipSampler, WindowSampler, trimmed
from flamingo_data.tasks.video.task import BucketedVideoTask, VideoTask
from flamingo_data.text.cleaning import clean_text


def make_video_task(context: TaskContext, options: VideoTaskOptions) -> VideoTask | BucketedVideoTask:
    """A task whose clips all have one size, or with `options.buckets` one that batches them by shape."""
    load_av()
    clean_text("", options.cleaning)  # A missing extra should show now, not in a worker.
    frames = options.num_frames or NUM_FRAMES
    shared: dict[str, Any] = {
        "captions": Captions(
            options.caption_field, options.require_caption, options.cleaning, options.keep, options.keep_chinese
        ),
        "tokenizers": Tokenizers(context.tokenizer, options.max_tokens),
        "sampler": _sampler(options, frames),
        "uint8": context.uint8_images,
        **options.model_dump(include={"use_img_num", "cfg", "flip_probability", "preference"}),
    }
    task: VideoTask | BucketedVideoTask
    if options.buckets is None:
        size = options.size or SIZE
        longest = trimmed(frames) if options.sampler == ResampleSampler.name else frames
        image_frames = 1 if options.image_mode == "image2image" else longest
        task = VideoTask(**shared, size=size if isinstance(size, tuple) else (size, size), image_frames=image_frames)
    else:
        buckets = Buckets(options.buckets, options.bucket_shapes or {}, options.bucket_multiple or BUCKET_MULTIPLE)
        task, frames = BucketedVideoTask(**shared, buckets=buckets), buckets.fewest_video_frames
    if options.use_img_num > frames:
        raise ConfigError(f"use_img_num is {options.use_img_num}, but a clip may have only {frames} frames. Lower it.")
    return task


def _sampler(options: VideoTaskOptions, frames: int) -> Sampler:
    if options.sampler != ResampleSampler.name:
        kind = ShortClipSampler if options.sampler == ShortClipSampler.name else WindowSampler
        return kind(frames, options.frame_interval or 1, options.fps_max)
    resampling = options.model_dump(include=set(RESAMPLING_OPTIONS), exclude_none=True)
    if options.buckets is not None:
        resampling["min_num_frames"] = 1  # The buckets decide what is too short.
    return ResampleSampler(frames, **resampling)
