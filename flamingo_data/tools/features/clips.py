"""A sample's pixels and caption, chosen as the `video` task chooses them. An image becomes a clip of one frame."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from flamingo_data import checks
from flamingo_data.errors import ConfigError
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.video import check_frame_size
from flamingo_data.task import Sample, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video import make_video_task
from flamingo_data.tasks.video.footage import Footage, Media, fields_of, is_number
from flamingo_data.tasks.video.task import VideoTask


class _Scaling(checks.Model):
    short_side: checks.Count = 512
    size_multiple: checks.Count = 2


_SAMPLER_OPTIONS = ("frame_interval", "text_add_fps", "fps_max", "train_fps", "drop_short_ratio", "min_num_frames")
_VIDEO_OPTIONS = ("size", "num_frames", "caption_field", "sampler", *_SAMPLER_OPTIONS)
_SCORE_FIELDS = ("aesthetic_score", "aesthetic", "aes")


class Captioned(NamedTuple):
    key: str
    #: (3, T, H, W)
    pixels: Pixels
    caption: str
    metadata: dict[str, Any]


class ClipReader(Task):
    """Scales to `short_side` and keeps the shape, or with `size` scales and crops every clip to one."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        checks.known_keys("clips", options, [*_Scaling.model_fields, *_VIDEO_OPTIONS])
        own = {name: value for name, value in options.items() if name not in _VIDEO_OPTIONS}
        if own and "size" in options:
            raise ConfigError(f"clips.{min(own)} has no effect beside clips.size. Remove one of them.")
        self._scaling: _Scaling = checks.validate(_Scaling, own, "clips")
        # Causal autoencoders take 4k + 1 frames, and some drop any others without a word.
        others = {"num_frames": 17, **{name: value for name, value in options.items() if name not in own}}
        video = checks.call_with_options("clips", make_video_task, others, TaskContext())
        assert isinstance(video, VideoTask)
        self._sampler, self._captions = video.sampler, video.captions
        self._size = video.size if "size" in options else None

    def prepare(self, sample: Sample) -> Captioned:
        media, fields = Media.of(sample), fields_of(sample)
        caption = self._captions.choose(sample, fields)
        footage = Footage(media, fields, sample.limits)
        indices = [0]
        timing: dict[str, float] = {"num_frames": 1}
        if not footage.is_image:
            indices, fps, padding, suffix = self._sampler.select(footage, sample)
            caption, timing = caption + suffix, {"num_frames": len(indices) - padding, "framerate": fps}
        height, width = self._size or self._scaled(*footage.measure()[1:3])
        check_frame_size(height, width, sample.limits, "scaled, it would have")
        scores = [{"aesthetic_score": fields[name]} for name in _SCORE_FIELDS if is_number(fields.get(name))]
        metadata = {"image_height": height, "image_width": width, **timing, **next(iter(scores), {}), "source": fields}
        return Captioned(sample.key, footage.read(indices, (height, width)), caption, metadata)

    def _scaled(self, *sides: int) -> tuple[int, int]:
        height, width = (round(side * self._scaling.short_side / min(sides)) for side in sides)
        return height + -height % self._scaling.size_multiple, width + -width % self._scaling.size_multiple

    def options(self) -> dict[str, Any]:
        return {
            **({"size": self._size} if self._size else self._scaling.model_dump()),
            "sampler": self._sampler.name,
            **asdict(self._sampler),
            "caption_field": self._captions.caption_field,
        }
