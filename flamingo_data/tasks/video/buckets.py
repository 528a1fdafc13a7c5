"""Buckets by resolution, length and aspect ratio, as in Open-Sora."""

from __future__ import annotations

import math
from operator import truediv
from typing import Annotated, Any, NamedTuple, Optional, Union

from pydantic import BeforeValidator, Field

from flamingo_data.common.checks import Count, Probability, choice
from flamingo_data.common.randomness import hash64
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.task import Sample
from flamingo_data.tasks.video.footage import Measures

_PIXEL_BUDGETS = {
    "256": 65_536,
    "240p": 102_240,
    "360p": 230_400,
    "512": 262_144,
    "480p": 409_920,
    "720p": 921_600,
    "1080p": 2_073_600,
}
_LEAST_SHARE_OF_BUDGET = 0.8
# Height to width. Each is also listed on its side.
_LANDSCAPES = ((3, 8), (9, 21), (12, 25), (1, 2), (9, 17), (27, 50), (9, 16), (5, 8), (2, 3), (3, 4), (1, 1))


def _pair(form: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if not (isinstance(value, (list, tuple)) and len(value) == 2):
            raise ValueError(f"must be {form}, not {value!r}.")
        return value

    return BeforeValidator(check)


# YAML reads the name 256 as a number, and JSON writes every key as text.
ResolutionName = Annotated[str, BeforeValidator(str)]
FrameCount = Annotated[Count, BeforeValidator(lambda key: int(key) if str(key).isdecimal() else key)]
_Chances = Union[Probability, Annotated[tuple[Probability, Probability], _pair("a probability or [probability, gate]")]]
_Entry = Annotated[tuple[_Chances, Optional[Count]], _pair("[probability, batch size]")]
FrameSize = Annotated[tuple[Count, Count], _pair("[height, width]")]
Table = dict[ResolutionName, dict[FrameCount, _Entry]]
Shapes = dict[ResolutionName, Annotated[list[FrameSize], Field(min_length=1)]]


class Bucket(NamedTuple):
    frames: int
    height: int
    width: int
    batch_size: int


class _Length(NamedTuple):
    frames: int
    probability: float
    #: The chance that this length is considered at all.
    gate: float
    batch_size: int


class _Resolution(NamedTuple):
    budget: int
    name: str
    shapes: list[tuple[int, int]]
    #: Longest first.
    lengths: list[_Length]


class Buckets:
    """From `{resolution: {frames: [probability, batch_size]}}`. `shapes` replaces or adds resolutions' shapes."""

    def __init__(self, table: Table, shapes: Shapes, multiple: int) -> None:
        listed = {**{name: _shapes(budget, multiple) for name, budget in _PIXEL_BUDGETS.items()}, **shapes}
        self._resolutions = []
        for name, entries in table.items():
            choice("A resolution in buckets", name, listed)
            budget = _PIXEL_BUDGETS.get(name) or max(map(math.prod, listed[name]))
            lengths = sorted((_length(name, frames, *entry) for frames, entry in entries.items()), reverse=True)
            self._resolutions.append(_Resolution(budget, name, listed[name], lengths))
        self._resolutions.sort(reverse=True)
        counts = [length.frames for each in self._resolutions for length in each.lengths if length.probability]
        if not counts:
            raise ConfigError("buckets accepts nothing. Give an entry a probability, as in {240p: {16: [1.0, 8]}}.")
        self.fewest_video_frames = min((frames for frames in counts if frames > 1), default=1)

    def assign(self, measures: Measures, most_frames: int, sample: Sample) -> tuple[str, Bucket]:
        """Draw the resolution and bucket of a clip, or of an image, which has one frame. Raise `Skip` for none."""
        frames, height, width, _ = measures
        reason = "no_bucket"
        for budget, name, shapes, lengths in self._resolutions:
            if height * width < _LEAST_SHARE_OF_BUDGET * budget:
                continue
            for length in lengths:
                if not (length.frames == 1 if frames == 1 else 1 < length.frames <= most_frames):
                    continue
                reason = "bucket_declined"
                if _passes(length.gate, sample, f"bucket_length/{name}", length.frames):
                    if _passes(length.probability, sample, f"bucket/{name}", length.frames):
                        shape = min(shapes, key=lambda shape: abs(truediv(*shape) - height / width))
                        return name, Bucket(length.frames, *shape, length.batch_size)
                    break
        raise Skip(reason, f"it has {frames} frames of {width}x{height} pixels")

    def reachable(self) -> list[Bucket]:
        return [
            Bucket(length.frames, *shape, length.batch_size)
            for resolution in self._resolutions
            for length in resolution.lengths
            for shape in resolution.shapes
            if length.probability
        ]

    def options(self) -> dict[str, Any]:
        """Shapes are hashed, to keep a saved state small."""
        return {
            name: {"lengths": [list(length) for length in lengths], "shapes": f"{hash64(shapes):x}"}
            for _, name, shapes, lengths in self._resolutions
        }


def _passes(probability: float, sample: Sample, purpose: str, number: int) -> bool:
    # Put this way round, an evaluation pass loses nothing to chance.
    return probability > 0 and not sample.chance(1 - probability, purpose, number)


def _shapes(budget: int, multiple: int) -> list[tuple[int, int]]:
    def side(ratio: float) -> int:
        return multiple * max(1, round(math.sqrt(budget * ratio) / multiple))

    wide = [(side(height / width), side(width / height)) for height, width in _LANDSCAPES]
    return sorted({*wide, *((width, height) for height, width in wide)})


def _length(resolution: str, frames: int, chances: _Chances, batch_size: int | None) -> _Length:
    probability, gate = chances if isinstance(chances, tuple) else (chances, 1.0)
    if batch_size is None and probability and gate:
        raise ConfigError(f"The batch size of buckets.{resolution}.{frames} is missing. Give one, or probability 0.")
    return _Length(frames, probability if gate else 0, gate, batch_size or 0)
