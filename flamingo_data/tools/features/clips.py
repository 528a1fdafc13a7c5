"""A sample's pixels and caption, chosen as the `video` task chooses them. An image becomes a clip of one frame."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, NamedTuple, Optional, Union

from pydantic import BeforeValidator, model_validator

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Text, option
from flamingo_data.errors import ConfigError
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.video.clip import check_frame_size
from flamingo_data.task import Sample, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.video import VideoTaskOptions, make_video_task
from flamingo_data.tasks.video.buckets import FrameSize, Table
from flamingo_data.tasks.video.footage import Footage, FootageFile, fields_of, is_number
from flamingo_data.tasks.video.options import FrameOptions
from flamingo_data.tasks.video.sampling import Selection
from flamingo_data.tasks.video.task import BucketedVideoTask, VideoTask
from flamingo_data.tools.features.autoencoders import Compression

_SCORE_FIELDS = ("aesthetic_score", "aesthetic", "aes")
_NUM_FRAMES = 17
_BUCKET_MULTIPLE = 16  # An autoencoder's 8 times a transformer's patch of 2.
#: The options of `clips` that are passed on to the `video` task.
_VIDEO_OPTIONS = {*FrameOptions.model_fields, "caption_field"}
_SCALING_OPTIONS = {"short_side", "size_multiple"}


def _with_batch_sizes_of_one(table: Any) -> Any:
    """An entry is a probability, or the `video` task's pair. Batch sizes are for the `features` task to choose."""
    if isinstance(table, Mapping):
        return {key: _with_batch_sizes_of_one(value) for key, value in table.items()}
    return [table[0] if isinstance(table, list) and len(table) == 2 else table, 1]


class ClipsOptions(FrameOptions):
    """The frames, size and caption that `prepare` encodes."""

    num_frames: Optional[Count] = option(None, f"Frames that are encoded of each clip; by default {_NUM_FRAMES}.")
    size: Union[Count, FrameSize, None] = option(None, "One [height, width] for all, in place of short_side.")
    buckets: Optional[Annotated[Table, BeforeValidator(_with_batch_sizes_of_one)]] = option(
        None, "A table of {resolution: {frames: probability}}. Each sample is encoded in one bucket."
    )
    bucket_multiple: Optional[Count] = option(
        None, f"What the sides of buckets are multiples of; by default {_BUCKET_MULTIPLE}."
    )
    short_side: Count = option(512, "The shorter side after scaling, in pixels.")
    size_multiple: Count = option(2, "Both sides are rounded up to a multiple of this.")
    caption_field: Optional[Text] = option(None, "The field that holds the caption, if it has an unusual name.")

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in _VIDEO_OPTIONS}

    @model_validator(mode="after")
    def _has_one_way_to_scale(self) -> ClipsOptions:
        scaling, rivals = self.model_fields_set & _SCALING_OPTIONS, self.model_fields_set & {"size", "buckets"}
        if scaling and rivals:
            raise ConfigError(f"clips.{min(scaling)} has no effect beside clips.{max(rivals)}. Remove one of them.")
        return self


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


def make_clip_reader(options: ClipsOptions, require_caption: bool) -> ClipReader:
    defaults = {"num_frames": _NUM_FRAMES} if options.buckets is None else {"bucket_multiple": _BUCKET_MULTIPLE}
    given = {name: value for name, value in options.given().items() if name in _VIDEO_OPTIONS}
    keys = {**defaults, **given, "require_caption": require_caption}
    video = make_video_task(TaskContext(), checks.validate(VideoTaskOptions, keys, "clips"))
    if isinstance(video, BucketedVideoTask):
        return _InBuckets(video)
    return _AtOneLength(video, None if options.size else options)


class ClipReader(Task):
    """The task that `prepare` runs on each sample. It decodes the pixels and chooses the caption to encode."""

    video: VideoTask | BucketedVideoTask

    def prepare(self, sample: Sample) -> Captioned:
        media, fields = FootageFile.of(sample), fields_of(sample)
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
    #: Gives `short_side` and `size_multiple`. Without it, every clip is scaled and cropped to the task's size.
    scaling: ClipsOptions | None
    crop_multiple: int = 1

    def _choose(self, footage: Footage, sample: Sample) -> _Choice:
        selection = None if footage.is_image else self.video.sampler.select(footage, sample)
        if not self.scaling:
            return _Choice(selection, self.video.size, {})
        measures = footage.measure()
        sides = measures.height, measures.width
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
            **(self.scaling.model_dump(include=_SCALING_OPTIONS) if self.scaling else {"size": self.video.size}),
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
