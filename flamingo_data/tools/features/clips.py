"""A sample's pixels and caption, chosen as the `video` task chooses them. An image becomes a clip of one frame."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, NamedTuple

from flamingo_data import checks
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.media.decoding import Pixels
from flamingo_data.task import Sample, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video import make_video_task
from flamingo_data.tasks.video.footage import Footage, Media, fields_of, is_number
from flamingo_data.tasks.video.task import VideoTask

_OWN_OPTIONS = ("short_side", "size_multiple")
_VIDEO_OPTIONS = (
    "size",
    "num_frames",
    "sampler",
    "frame_interval",
    "text_add_fps",
    "fps_max",
    "train_fps",
    "drop_short_ratio",
    "min_num_frames",
    "caption_field",
)
_SCORE_FIELDS = ("aesthetic_score", "aesthetic", "aes")


class Captioned(NamedTuple):
    #: (3, T, H, W)
    pixels: Pixels
    caption: str
    metadata: dict[str, Any]


class ClipReader(Task):
    """Scales to `short_side` and keeps the shape, or with `size` scales and crops every clip to one."""

    def __init__(self, setting: Any) -> None:
        options = checks.mapping("clips", setting)
        checks.known_keys("clips", options, [*_OWN_OPTIONS, *_VIDEO_OPTIONS])
        if "size" in options and (other := next(filter(options.__contains__, _OWN_OPTIONS), None)):
            raise ConfigError(f"clips.{other} has no effect beside clips.size. Remove one of them.")
        self._short_side = checks.whole_number("clips.short_side", options.pop("short_side", 512))
        self._multiple = checks.whole_number("clips.size_multiple", options.pop("size_multiple", 2))
        # Causal autoencoders take 4k + 1 frames, and some drop any others without a word.
        video = make_video_task(TaskContext(), **{"num_frames": 17, **options})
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
        height, width = self._size or self._scaled(footage)
        if height * width > sample.limits.frame_pixels:
            what = f"scaled, it would have {width}x{height} pixels"
            raise BadSample("frame_too_large", sample.limits.exceeded("frame_pixels", what))
        scores = [{"aesthetic_score": fields[name]} for name in _SCORE_FIELDS if is_number(fields.get(name))]
        metadata = {"image_height": height, "image_width": width, **timing, **next(iter(scores), {}), "source": fields}
        return Captioned(footage.read(indices, (height, width)), caption, metadata)

    def _scaled(self, footage: Footage) -> tuple[int, int]:
        _, *sides, _ = footage.measure()
        height, width = (round(side * self._short_side / min(sides)) for side in sides)
        return height + -height % self._multiple, width + -width % self._multiple

    def options(self) -> dict[str, Any]:
        scaling = {"short_side": self._short_side, "size_multiple": self._multiple}
        return {
            **({"size": self._size} if self._size else scaling),
            "sampler": self._sampler.name,
            **asdict(self._sampler),
            "caption_field": self._captions.caption_field,
        }
