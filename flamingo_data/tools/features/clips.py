"""A sample's pixels and caption, chosen as the `video` task chooses them. An image becomes a clip of one frame."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from flamingo_data.common import checks
from flamingo_data.errors import ConfigError
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.video import check_frame_size
from flamingo_data.task import Sample, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video import make_video_task
from flamingo_data.tasks.video.footage import Footage, Media, fields_of, is_number
from flamingo_data.tasks.video.sampling import Selection
from flamingo_data.tasks.video.task import BucketedVideoTask, VideoTask
from flamingo_data.tools.features.autoencoders import Compression


class _Scaling(checks.Model):
    short_side: checks.Count = 512
    size_multiple: checks.Count = 2


_SAMPLER_OPTIONS = ("frame_interval", "text_add_fps", "fps_max", "train_fps", "drop_short_ratio", "min_num_frames")
_SHAPE_OPTIONS = ("size", "num_frames", "buckets", "bucket_shapes", "bucket_multiple")
_VIDEO_OPTIONS = ("caption_field", "sampler", *_SHAPE_OPTIONS, *_SAMPLER_OPTIONS)
_SCORE_FIELDS = ("aesthetic_score", "aesthetic", "aes")


class Captioned(NamedTuple):
    key: str
    #: (3, T, H, W)
    pixels: Pixels
    caption: str
    metadata: dict[str, Any]


class _Choice(NamedTuple):
    #: None for an image.
    selection: Selection | None
    size: tuple[int, int]
    metadata: dict[str, Any]


def make_clip_reader(options: Mapping[str, Any], require_caption: bool = True) -> ClipReader:
    checks.known_keys("clips", options, [*_Scaling.model_fields, *_VIDEO_OPTIONS])
    own = {name: value for name, value in options.items() if name not in _VIDEO_OPTIONS}
    others = {name: value for name, value in options.items() if name not in own and value is not None}
    if own and (rival := next(filter(others.__contains__, ("size", "buckets")), None)):
        raise ConfigError(f"clips.{min(own)} has no effect beside clips.{rival}. Remove one of them.")
    if "buckets" in others:
        # An autoencoder's 8 times a transformer's patch of 2.
        others = {"bucket_multiple": 16, **others, "buckets": _without_batch_sizes(others["buckets"])}
    else:
        others = {"num_frames": 17, **others}
    video = checks.call_with_options(
        "clips", make_video_task, {**others, "require_caption": require_caption}, TaskContext()
    )
    if isinstance(video, BucketedVideoTask):
        return _InBuckets(video)
    assert isinstance(video, VideoTask)
    return _AtOneLength(video, None if "size" in others else checks.validate(_Scaling, own, "clips"))


def _without_batch_sizes(table: Any) -> Any:
    """An entry is a probability, or the `video` task's pair. Batch sizes are for the `features` task to choose."""
    if isinstance(table, Mapping):
        return {key: _without_batch_sizes(value) for key, value in table.items()}
    return [table[0] if isinstance(table, list) and len(table) == 2 else table, 1]


class ClipReader(Task):
    video: VideoTask | BucketedVideoTask

    def prepare(self, sample: Sample) -> Captioned:
        media, fields = Media.of(sample), fields_of(sample)
        caption = self.video.captions.choose(sample, fields)
        footage = Footage(media, fields, sample.limits)
        selection, (height, width), own = self._choose(footage, sample)
        check_frame_size(height, width, sample.limits, "scaled, it would have")
        indices, metadata = [0], {"image_height": height, "image_width": width, "num_frames": 1, **own}
        if selection:
            indices, fps, true_fps, padding, suffix = selection
            metadata.update(num_frames=len(indices) - padding, framerate=fps, true_fps=true_fps)
            caption += suffix if caption else ""
        if scores := [fields[name] for name in _SCORE_FIELDS if is_number(fields.get(name))]:
            metadata["aesthetic_score"] = scores[0]
        return Captioned(sample.key, footage.read(indices, (height, width)), caption, {**metadata, "source": fields})

    @abstractmethod
    def _choose(self, footage: Footage, sample: Sample) -> _Choice: ...

    @abstractmethod
    def fitted_to(self, compression: Compression) -> ClipReader:
        """Refuse shapes of which the autoencoder would drop frames or pixels without a word."""


@dataclass(eq=False)
class _AtOneLength(ClipReader):
    video: VideoTask
    #: Without it, every clip is scaled and cropped to the task's size.
    scaling: _Scaling | None
    crop_multiple: int = 1

    def _choose(self, footage: Footage, sample: Sample) -> _Choice:
        selection = None if footage.is_image else self.video.sampler.select(footage, sample)
        if not self.scaling:
            return _Choice(selection, self.video.size, {})
        sides = footage.measure()[1:3]
        scaled = (round(side * self.scaling.short_side / min(sides)) for side in sides)
        height, width = (side + -side % self.scaling.size_multiple for side in scaled)
        return _Choice(selection, (height - height % self.crop_multiple, width - width % self.crop_multiple), {})

    def fitted_to(self, compression: Compression) -> ClipReader:
        longest, *shorter = self.video.sampler.lengths()
        _check_frames("clips.num_frames", [longest], compression)
        _check_frames("clips.drop_short_ratio", shorter, compression)
        if not self.scaling:
            _check_sides("clips.size", self.video.size, compression)
        elif "size_multiple" in self.scaling.model_fields_set:
            _check_sides("clips.size_multiple", [self.scaling.size_multiple], compression)
        else:
            _check_sides("clips.short_side", [self.scaling.short_side], compression)
        return replace(self, crop_multiple=compression.space)

    def options(self) -> dict[str, Any]:
        return {
            **(self.scaling.model_dump() if self.scaling else {"size": self.video.size}),
            "sampler": self.video.sampler.name,
            **asdict(self.video.sampler),
            "caption_field": self.video.captions.caption_field,
        }


@dataclass(eq=False)
class _InBuckets(ClipReader):
    video: BucketedVideoTask

    def _choose(self, footage: Footage, sample: Sample) -> _Choice:
        sampler, measures = self.video.sampler, footage.measure()
        resolution, bucket = self.video.buckets.assign(measures, sampler.most_frames(measures, footage), sample)
        selection = None if footage.is_image else sampler.select_exactly(bucket.frames, footage, sample)
        return _Choice(selection, (bucket.height, bucket.width), {"resolution": resolution})

    def fitted_to(self, compression: Compression) -> ClipReader:
        frames, heights, widths, _ = zip(*self.video.buckets.reachable())
        _check_frames("clips.buckets", frames, compression)
        _check_sides("clips.bucket_multiple or bucket_shapes", heights + widths, compression)
        return self

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self.video.options().items() if name in _VIDEO_OPTIONS}


def _check_frames(key: str, counts: Iterable[int], compression: Compression) -> None:
    for count in counts:
        if not compression.takes(count):
            below = count - (count - 1) % compression.time
            raise ConfigError(
                f"{key} gives clips of {count} frames, but the autoencoder takes {compression.time}k + 1, such as "
                f"{below} or {below + compression.time}, and would drop the rest. Change it."
            )


def _check_sides(key: str, sides: Iterable[int], compression: Compression) -> None:
    for side in sides:
        if side % compression.space:
            raise ConfigError(
                f"{key} has {side}, but the autoencoder takes multiples of {compression.space} pixels. "
                f"Change it, such as to {side + -side % compression.space}."
            )
