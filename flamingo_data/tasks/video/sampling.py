"""Which frames of a clip an example gets."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import ClassVar, NamedTuple, Union

from flamingo_data.errors import ConfigError, Skip
from flamingo_data.media.video.clip import evenly_spaced
from flamingo_data.task import Sample
from flamingo_data.tasks.video.footage import Footage, Measures

_SAME_RATE_WITHIN = 0.1
# A camera's clock wavers, and a frame that is this late is still the one that was meant.
_JITTER_SECONDS = Fraction(2, 1000)
_UNSPOKEN_FPS_CAP = 999


class Selection(NamedTuple):
    indices: list[int]
    #: The rate that the model is told.
    fps: float
    #: The rate at which these frames play at the clip's own speed; 0 if there is only one.
    true_fps: float = 0
    #: How many of the last indices only repeat a frame to fill the length.
    padding: int = 0
    caption_suffix: str = ""


@dataclass(frozen=True)
class WindowSampler:
    """Evenly spaced frames of a random window, as in Open-Sora. With `fps_max`, the clip's rate sets the interval."""

    name: ClassVar[str] = "window"
    num_frames: int
    frame_interval: int
    fps_max: float | None

    def interval(self, fps: float) -> int:
        return self.frame_interval if self.fps_max is None else cap_fps(fps, self.fps_max).interval

    def most_frames(self, measures: Measures, footage: Footage | None) -> int:
        """The longest bucket that a clip can fill."""
        return measures.frames // self.interval(measures.fps)

    def select_exactly(self, count: int, footage: Footage, sample: Sample) -> Selection:
        return replace(self, num_frames=count).select(footage, sample)

    def lengths(self) -> list[int]:
        """The numbers of frames that `select` may give."""
        return [self.num_frames]

    def select(self, footage: Footage, sample: Sample) -> Selection:
        if len(footage) < self.num_frames:
            raise Skip("too_short", f"it has {len(footage)} of the {self.num_frames} frames needed")
        span = min(self.num_frames * self.interval(footage.fps), len(footage))
        start = _start(len(footage) - span, sample)
        return self._selection([start + index for index in evenly_spaced(span, self.num_frames)], footage)

    def _selection(self, indices: list[int], footage: Footage) -> Selection:
        padding, true_fps = self.num_frames - len(indices), _mean_rate(indices, footage)
        indices = indices + indices[-1:] * padding
        if math.isnan(footage.fps):
            return Selection(indices, 0, true_fps, padding)
        if self.fps_max is None:
            return Selection(indices, footage.fps // self.frame_interval, true_fps, padding)
        rate = cap_fps(footage.fps, self.fps_max).fps
        suffix = f" {round(rate, 2):g} FPS." if self.fps_max < _UNSPOKEN_FPS_CAP else ""
        return Selection(indices, rate, true_fps, padding, suffix)


class ShortClipSampler(WindowSampler):
    """A window, but a clip that is too short for one is trimmed to 4k + 1 frames and padded, as in CogVideoX."""

    name = "short_clip"

    def select(self, footage: Footage, sample: Sample) -> Selection:
        if len(footage) >= self.num_frames:
            return super().select(footage, sample)
        return self._selection(list(range(trimmed(len(footage)))), footage)


@dataclass(frozen=True)
class ResampleSampler:
    """The frames on screen at each tick of `train_fps`, as in Open-Sora-Plan."""

    name: ClassVar[str] = "resample"
    num_frames: int
    train_fps: float = 24.0
    drop_short_ratio: float = 1.0
    min_num_frames: int = 29

    def __post_init__(self) -> None:
        if (length := trimmed(self.num_frames)) < self.min_num_frames:
            raise ConfigError(
                f"num_frames: {self.num_frames} is trimmed to {length} (4k + 1), below min_num_frames: "
                f"{self.min_num_frames}, so every clip would be dropped. Raise num_frames or lower min_num_frames."
            )

    def select(self, footage: Footage, sample: Sample) -> Selection:
        ticks = self._count_ticks(footage)
        length = trimmed(min(ticks, self.num_frames))
        dropped = self.drop_short_ratio == 1 or sample.chance(self.drop_short_ratio, "drop_short")
        if (ticks < self.num_frames and dropped) or length < self.min_num_frames:
            raise self._too_short(ticks, self.num_frames)
        return self._selection(_start(max(0, ticks - self.num_frames), sample), length, footage)

    def most_frames(self, measures: Measures, footage: Footage | None) -> int:
        return self._count_ticks(footage) if footage else math.ceil(measures.frames / self._step(measures.fps))

    def select_exactly(self, count: int, footage: Footage, sample: Sample) -> Selection:
        if (ticks := self._count_ticks(footage)) < count:
            raise self._too_short(ticks, count)
        return self._selection(_start(ticks - count, sample), count, footage)

    def lengths(self) -> list[int]:
        longest = trimmed(self.num_frames)
        return [longest] if self.drop_short_ratio == 1 else list(range(longest, self.min_num_frames - 1, -4))

    def _too_short(self, ticks: int, needed: int) -> Skip:
        return Skip("too_short", f"it has {ticks} of {needed} frames at {self.train_fps:g} fps")

    def _selection(self, start: int, length: int, footage: Footage) -> Selection:
        is_unchanged = footage.constant_rate and self._step(footage.fps) == 1
        true_fps = 0 if length == 1 else footage.fps if is_unchanged else self.train_fps
        return Selection(self._frames_at(range(start, start + length), footage), self.train_fps, true_fps)

    def _count_ticks(self, footage: Footage) -> int:
        if footage.constant_rate:
            return math.ceil(len(footage) / self._step(footage.fps))
        return math.ceil((footage.seconds(-1) + 1 / _exact(footage.fps)) * _exact(self.train_fps))

    def _frames_at(self, ticks: range, footage: Footage) -> list[int]:
        if footage.constant_rate:
            step = self._step(footage.fps)
            return [math.floor(tick * step) for tick in ticks]
        times = [footage.seconds(index) for index in range(len(footage))]
        return [bisect_right(times, tick / _exact(self.train_fps) + _JITTER_SECONDS) - 1 for tick in ticks]

    def _step(self, fps: float) -> Fraction:
        differs = abs(fps - self.train_fps) >= _SAME_RATE_WITHIN
        return _exact(fps) / _exact(self.train_fps) if differs else Fraction(1)


Sampler = Union[WindowSampler, ResampleSampler]


class CappedRate(NamedTuple):
    interval: int
    fps: float


def cap_fps(fps: float, fps_max: float) -> CappedRate:
    """The interval that brings `fps` under the cap, and the rate that it gives."""
    if math.isnan(fps) or fps < fps_max:
        return CappedRate(1, fps)
    interval = math.ceil(fps / fps_max)
    return CappedRate(interval, fps // interval)


def trimmed(length: int) -> int:
    """The largest 4k + 1 that fits, which is what a causal video autoencoder takes."""
    return length - (length - 1) % 4


def _mean_rate(indices: list[int], footage: Footage) -> float:
    first, last = indices[0], indices[-1]
    if first == last:
        return 0
    # A container's clock rounds the times of a constant rate.
    seconds = (last - first) / footage.fps if footage.constant_rate else footage.seconds(last) - footage.seconds(first)
    return (len(indices) - 1) / float(seconds)


def _start(last: int, sample: Sample) -> int:
    """Any start up to and including `last`; in an evaluation pass, the middle one."""
    return sample.choose(range(last + 1), "frame_start") if sample.training else last // 2


def _exact(rate: float) -> Fraction:
    # In floating point, a product that should be whole may fall just short and round down to the wrong frame.
    return Fraction(rate).limit_denominator(100_000) or Fraction(rate)
