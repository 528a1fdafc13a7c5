"""A sample's clip or image, cut and cropped as its fields say."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE_SUFFIXES, is_animation
from flamingo_data.errors import BadSample
from flamingo_data.media.decoding import Pixels, check_size, decode_image, image_size
from flamingo_data.media.notes import Noting
from flamingo_data.media.pixels import Crop, resize
from flamingo_data.media.video.clip import Clip, Content, fetch
from flamingo_data.sources.manifest import VIDEO_SUFFIXES, LocalPath
from flamingo_data.sources.rows.cells import is_missing, structured
from flamingo_data.task import Sample

IMAGE_FPS = 120

# A GIF may move, and its first frame would pass for it in silence.
_STILL_SUFFIXES = tuple(suffix for suffix in IMAGE_SUFFIXES if suffix != "gif")


class Measures(NamedTuple):
    frames: int
    height: int
    width: int
    fps: float


class FootageFile(NamedTuple):
    """The file of a clip or an image, not yet opened."""

    suffix: str
    content: Content

    @classmethod
    def of(cls, sample: Sample, prefix: str = "", reason: str = "no_video") -> FootageFile:
        """A clip wins over an image, which may be its thumbnail. With neither, the sample is skipped."""
        on_disk = sample.get(f"{prefix}path")
        if isinstance(on_disk, LocalPath):
            return cls(on_disk.path().suffix[1:].lower(), on_disk.path())
        member = sample.find([prefix + suffix for suffix in (*VIDEO_SUFFIXES, *_STILL_SUFFIXES)], reason)
        # Another process can read a shard's member from its place. A row's file would be downloaded again.
        content = sample[member] if "file" in fields_of(sample) else partial(sample.__getitem__, member)
        return cls(member.removeprefix(prefix), content)

    @property
    def is_image(self) -> bool:
        return self.suffix in _STILL_SUFFIXES


class Footage:
    """Frames numbered from the start of the cut. An image has one. It holds no pixels, so it is cheap to pickle."""

    def __init__(self, media: FootageFile, fields: Mapping[str, Any], limits: Limits) -> None:
        self._media, self._limits, self._crop = media, limits, _crop_of(fields)
        self._clip = None if media.is_image else Clip(media.content, limits)
        self._cut = range(1) if self._clip is None else _cut_of(fields, len(self._clip), self._clip.fps)
        self.is_image = media.is_image
        self.constant_rate = self._clip is None or self._clip.constant_rate
        self.fps = IMAGE_FPS if self._clip is None else self._clip.fps

    def __len__(self) -> int:
        return len(self._cut)

    def seconds(self, index: int) -> Fraction:
        """When a frame appears, counted from the first."""
        clip = self._clip
        return Fraction(0) if clip is None else clip.seconds(self._cut[index]) - clip.seconds(self._cut[0])

    def measure(self, verify: bool = False) -> Measures:
        """An image's header tells its size. To `verify` it is to decode it, a JPEG at an eighth of the scale."""
        with Noting([]):  # `read` decodes it again, and its notes are counted then.
            whole = self._clip or (decode_image(self._image_bytes(), self._limits, least_side=1) if verify else None)
        height, width = (whole.height, whole.width) if whole else image_size(self._image_bytes(), self._limits)
        return Measures(len(self), *_cropped_size(height, width, self._crop), self.fps)

    def read(self, indices: Sequence[int], size: tuple[int, int], flip: bool = False) -> Pixels:
        """These frames as (3, T, H, W), scaled to cover `size` and cropped at the centre."""
        slots: dict[int, list[int]] = {}
        for slot, index in enumerate(indices):
            slots.setdefault(self._cut[index], []).append(slot)
        clip = self._clip
        frames = clip.frames(slots) if clip else [(0, decode_image(self._image_bytes(), self._limits).pixels)]
        video = np.empty((3, len(indices), *size), np.uint8)
        for index, pixels in frames:
            check_size(*_cropped_size(len(pixels), pixels.shape[1], self._crop), self._limits)
            video[:, slots[index]] = _cover(pixels[self._crop], size, flip)[:, None]
        return video

    def _image_bytes(self) -> bytes:
        data = fetch(self._media.content)
        assert isinstance(data, bytes)  # Only clips stay on disk.
        if is_animation(data):  # Its first frame would pass for it in silence.
            raise BadSample("no_video", "it is an animated image; convert it to a video, such as an MP4")
        return data


def fields_of(sample: Sample) -> dict[str, Any]:
    """A manifest's row, or what a shard's `json` member holds."""
    fields = sample.json() if "json" in sample else {}
    return fields if isinstance(fields, dict) else {}


def stated_measures(media: FootageFile, fields: Mapping[str, Any]) -> Measures | None:
    """What a manifest's row says, if it says all. A shard's `json` often describes the clip before it was cut."""
    size = fields["resolution"] if isinstance(fields.get("resolution"), dict) else fields
    frames, fps = (1, IMAGE_FPS) if media.is_image else (fields.get("num_frames"), fields.get("fps"))
    stated: list[Any] = [frames, size.get("height"), size.get("width"), fps]
    if "file" not in fields or not all(is_number(value) and value >= 1 for value in stated):
        return None
    count, height, width, rate = stated
    return Measures(int(count), *_cropped_size(int(height), int(width), _crop_of(fields)), rate)


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e18


def _cover(pixels: Pixels, size: tuple[int, int], flip: bool) -> Pixels:
    (height, width, _), (out_height, out_width) = pixels.shape, size
    scale = max(out_height / height, out_width / width)
    height, width = round(height * scale), round(width * scale)
    crop = Crop((height - out_height) // 2, (width - out_width) // 2, out_height, out_width)
    return resize(pixels, (height, width), crop, flip=flip)


def _positions(fields: Mapping[str, Any], name: str, lengths: Sequence[int], form: str) -> list[int]:
    values = structured(fields.get(name))
    if is_missing(values) or values == []:
        return []
    if not (isinstance(values, list) and len(values) in lengths and all(is_number(v) and v >= 0 for v in values)):
        raise BadSample("bad_field", f"{name} must be {form}, not {values!r:.80}")
    return [int(value) for value in values]


def _cut_of(fields: Mapping[str, Any], frames: int, fps: float) -> range:
    cut = _positions(fields, "cut", (1, 2), "[first frame] or [first frame, end]")
    if not cut:
        return range(frames)
    length, duration = fields.get("num_frames"), fields.get("duration", 0)
    if not is_number(length):
        length = duration * fps if is_number(duration) else 0
    ends = [cut[0] + math.floor(length + 1e-6)] if length and length > 0 else []
    kept = range(cut[0], min([frames, *cut[1:], *ends]))
    if not kept:
        raise BadSample("bad_field", f"cut {cut} leaves none of the clip's {frames} frames")
    return kept


def _crop_of(fields: Mapping[str, Any]) -> tuple[slice, slice]:
    x0, x1, y0, y1 = _positions(fields, "crop", (4,), "[x0, x1, y0, y1]") or (0, None, 0, None)
    return slice(y0, y1), slice(x0, x1)


def _cropped_size(height: int, width: int, crop: tuple[slice, slice]) -> tuple[int, int]:
    rows, columns = crop
    size = len(range(height)[rows]), len(range(width)[columns])
    if not all(size):
        raise BadSample("bad_field", f"crop leaves none of the {width}x{height} pixels; it is [x0, x1, y0, y1]")
    return size
