"""Clips and images with captions, at one size or in buckets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Callable, NamedTuple

import numpy as np

from flamingo_data.descriptions import Row
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.sources.manifest import REJECTED
from flamingo_data.task import BucketedTask, Sample, Task
from flamingo_data.tasks.video.batching import NORMALIZATION, Frames, collate_first_frames, collate_frames, describe_row
from flamingo_data.tasks.video.buckets import Bucket, Buckets
from flamingo_data.tasks.video.footage import (
    IMAGE_FPS,
    Footage,
    FootageFile,
    Measures,
    fields_of,
    is_number,
    stated_measures,
)
from flamingo_data.tasks.video.prompts import Captions, Tokenizers
from flamingo_data.tasks.video.sampling import ResampleSampler, Sampler, Selection

_Select = Callable[[Footage, Sample], Selection]

_SCORES = ("score", "score_rejected")
_ADVICE = {
    "no_video": "A sample needs a member such as KEY.mp4 or KEY.jpg. A source's 'members' option renames suffixes.",
    "missing_file": "A manifest's paths are relative to data_folder, or else to the manifest's own folder.",
    "no_caption": "Name the captions' field with caption_field, or set require_caption: false.",
    "too_short": "Lower num_frames, or keep short clips with sampler: short_clip.",
    "no_bucket": "Add a bucket with fewer pixels or frames. Images need one with a frame count of 1.",
    "bucket_declined": "Raise the buckets' probabilities.",
    "no_rejected": "With preference: true, a row needs file_rejected, and a shard's sample KEY.rejected.mp4.",
    "no_score": "With preference: true, each sample needs the numbers score and score_rejected.",
}


@dataclass
class _PendingClip:
    """A sample whose caption is chosen and whose frames are not yet decoded. It can be sent to any process."""

    sample: Sample
    fields: dict[str, Any]
    caption: str
    media: FootageFile
    rejected: FootageFile | None
    footage: Footage | None = None

    def open(self) -> Footage:
        if self.footage is None:
            self.footage = Footage(self.media, self.fields, self.sample.limits)
        return self.footage


class _BucketedClip(NamedTuple):
    """A sample that waits in its bucket until that holds a batch."""

    pending: _PendingClip
    measures: Measures
    bucket: Bucket


class _VideoExample(NamedTuple):
    key: str
    file: str
    text: str
    ids: list[list[int]]
    fps: float
    true_fps: float
    video: Frames
    rejected: Frames | None
    scores: dict[str, float]


@dataclass(eq=False)
class _VideoTask(Task):
    """What the task does with and without buckets: captions, decoding and collating."""

    captions: Captions
    tokenizers: Tokenizers
    use_img_num: int
    cfg: float
    flip_probability: float
    preference: bool
    uint8: bool

    samples_per_job = 1
    #: Turns a uint8 `video` or `first_frame` into [-1, 1], on whatever device it is on.
    normalization = NORMALIZATION

    def _choose_caption(self, sample: Sample) -> _PendingClip:
        media, fields, rejected = FootageFile.of(sample), fields_of(sample), None
        if self.preference:
            rejected = FootageFile.of(sample, REJECTED, "no_rejected")
            if not all(is_number(fields.get(name)) for name in _SCORES):
                raise Skip("no_score", "score and score_rejected must both be numbers")
        elif any(suffix.startswith(REJECTED) for suffix in sample):
            sample.note("rejected_unused")
        return _PendingClip(sample, fields, self.captions.choose(sample, fields), media, rejected)

    def _example(
        self, pending: _PendingClip, select: _Select, image_frames: int, size: tuple[int, int]
    ) -> _VideoExample:
        sample, fields = pending.sample, pending.fields
        halves = [pending.open()]
        if pending.rejected:
            halves.append(Footage(pending.rejected, fields, sample.limits))
        still = Selection([0] * image_frames, IMAGE_FPS)
        selections = [still if footage.is_image else select(footage, sample) for footage in halves]
        flip = sample.chance(self.flip_probability, "flip")
        video, *rejected = (
            Frames(footage.read(selection.indices, size, flip), len(selection.indices) - selection.padding)
            for footage, selection in zip(halves, selections)
        )
        dropped = sample.chance(self.cfg, "caption_dropout")
        text = "" if dropped or not pending.caption else pending.caption + selections[0].caption_suffix
        return _VideoExample(
            key=sample.key,
            file=fields["file"] if isinstance(fields.get("file"), str) else f"{sample.key}.{pending.media.suffix}",
            text=text,
            ids=self.tokenizers.encode(text),
            fps=selections[0].fps,
            true_fps=selections[0].true_fps,
            video=video,
            rejected=rejected[0] if rejected else None,
            scores={name: fields[name] for name in _SCORES if rejected},
        )

    def collate(self, examples: list[_VideoExample]) -> dict[str, Any]:
        chosen = [example.video for example in examples]
        rejected = [example.rejected for example in examples if example.rejected]
        length, extra = max(clip.pixels.shape[1] for clip in chosen + rejected), self.use_img_num
        height, width = chosen[0].pixels.shape[2:]
        batch = {
            **collate_frames("video", chosen, length, extra, self.uint8),
            **self.tokenizers.collate([example.ids for example in examples], extra),
            "text": [example.text for example in examples],
            "file": [example.file for example in examples],
            "keys": [example.key for example in examples],
            "num_frames": np.array([clip.real for clip in chosen], np.int64),
            "height": np.full(len(examples), height, np.int64),
            "width": np.full(len(examples), width, np.int64),
            "ar": np.full(len(examples), height / width, np.float32),
            "fps": np.array([example.fps for example in examples], np.float32),
            "true_fps": np.array([example.true_fps for example in examples], np.float32),
        }
        if rejected:
            batch.update(collate_frames("video_rejected", rejected, length, extra, self.uint8))
            batch.update({name: np.array([each.scores[name] for each in examples], np.float32) for name in _SCORES})
        return batch

    def describe(self, batch: Any) -> list[Row]:
        rows = range(len(batch["keys"]))
        return [describe_row(batch, row, self.use_img_num, self.tokenizers.given) for row in rows]

    def options(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("use_img_num", "cfg", "flip_probability", "preference")}
        return {"type": "video", **own, **asdict(self.captions), **self.tokenizers.options()}

    def advice(self, skipped: Mapping[str, int]) -> str:
        return " ".join(advice for reason, advice in _ADVICE.items() if reason in skipped)

    def mixed_with(self, others: Sequence[Task]) -> Task:
        super().mixed_with(others)
        own = self.options()
        for other in (task.options() for task in others):
            for name in ("size", "use_img_num", "preference", "max_tokens"):
                if own.get(name) != other.get(name):
                    raise ConfigError(
                        f"Video sources share batches, so they need the same {name}, not {own.get(name)} and "
                        f"{other.get(name)}. Make them equal, or give each a loader of its own."
                    )
        return self


@dataclass(eq=False)
class VideoTask(_VideoTask):
    """Gives every clip the same height and width."""

    sampler: Sampler
    size: tuple[int, int]
    #: How often an image is repeated.
    image_frames: int

    def prepare(self, sample: Sample) -> _VideoExample:
        return self._example(self._choose_caption(sample), self.sampler.select, self.image_frames, self.size)

    def collate(self, examples: list[_VideoExample]) -> dict[str, Any]:
        first_frames = collate_first_frames([example.video for example in examples], self.uint8)
        return {**super().collate(examples), "first_frame": first_frames}

    def options(self) -> dict[str, Any]:
        sampling = {"sampler": self.sampler.name, **asdict(self.sampler), "image_frames": self.image_frames}
        return {**super().options(), **sampling, "size": list(self.size)}


@dataclass(eq=False)
class BucketedVideoTask(_VideoTask, BucketedTask):
    """Batches clips by length and shape. A clip is decoded only when its bucket is full."""

    sampler: Sampler
    buckets: Buckets

    def prepare(self, sample: Sample) -> _BucketedClip:
        pending = self._choose_caption(sample)
        # A damaged image must take no place in a bucket: saved states count on the order that this gives.
        measures = stated_measures(pending.media, pending.fields) or pending.open().measure(verify=True)
        _, bucket = self.buckets.assign(measures, self.sampler.most_frames(measures, pending.footage), sample)
        return _BucketedClip(pending, measures, bucket)

    def bucket(self, unfinished: _BucketedClip) -> tuple[Bucket, int]:
        return unfinished.bucket, unfinished.bucket.batch_size

    def batch_cost(self, unfinished: _BucketedClip) -> int:
        frames, height, width, batch_size = unfinished.bucket
        return frames * height * width * batch_size

    def finish(self, unfinished: _BucketedClip) -> _VideoExample:
        pending, stated, (frames, height, width, _) = unfinished
        if not pending.media.is_image:
            shown = pending.open().measure()
            if (shown.width, shown.height) == (stated.height, stated.width) and shown.height != shown.width:
                raise BadSample("bad_field", "its row swaps height and width; give them as shown, after rotation")
        return self._example(pending, partial(self.sampler.select_exactly, frames), frames, (height, width))

    def options(self) -> dict[str, Any]:
        sampling: dict[str, Any]
        if isinstance(self.sampler, ResampleSampler):
            sampling = {"sampler": self.sampler.name, "train_fps": self.sampler.train_fps}
        else:
            sampling = {"frame_interval": self.sampler.frame_interval, "fps_max": self.sampler.fps_max}
        return {**super().options(), **sampling, "buckets": self.buckets.options()}
