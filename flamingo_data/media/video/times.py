"""When each frame of a video is shown. A stated number of frames is often wrong, and shows no variable rate."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media.video.mp4_tables import composition_offsets

# Containers round times to their own clock, such as whole milliseconds.
_SLACK_SECONDS = 0.001


class Stretch(NamedTuple):
    """A part of a video, in seconds from its first frame. A frame that appears at `end` is not in it."""

    start: float = 0.0
    end: float = math.inf

    def holds(self, seconds: float) -> bool:
        return self.start <= seconds + _SLACK_SECONDS < self.end

    def empty_error(self) -> BadSample:
        end = "its end" if self.end == math.inf else f"{self.end:g}"
        return BadSample("bad_field", f"its video has no frame from second {self.start:g} to {end}")


WHOLE = Stretch()


class Keyframe(NamedTuple):
    shown_at: int
    #: A time to seek to that is not past it.
    seek_time: int


class _Packet(NamedTuple):
    """As much of PyAV's packet as tells its time."""

    pts: int
    dts: int
    duration: int
    is_keyframe: bool
    is_discard: bool
    is_corrupt: bool = False


class FrameTimes:
    """In ticks of `time_base`, and in rising order.

    An MP4's come from its header. Of any other file, the packets of the stretch are read.
    """

    def __init__(self, file: BinaryIO, container: Any, stream: Any, stretch: Stretch, limits: Limits) -> None:
        self.time_base = Fraction(stream.time_base)
        is_avi = container.format.name == "avi"
        # AVI stores no times, so FFmpeg makes them up in decoding order. Reordered frames can then only be counted.
        self.are_counted = is_avi and bool(stream.codec_context.has_b_frames)
        if not is_avi:  # A live AVI states a billion.
            check_frame_count(stream.frames, limits)
        packets, origin = _from_header(file, container, stream), None
        if packets is None and (stretch == WHOLE or self.are_counted):
            packets = packets_of(container, stream)
        elif packets is None:
            origin = stream.start_time or 0
            packets = self._within(container, stream, stretch, origin)
        self.keyframes: list[Keyframe] = []
        self._end = -math.inf
        #: Also those around the stretch that were seen.
        self.listed = self._list(packets, limits)
        #: When the file's first frame is shown.
        self.origin: int = min(self.listed, default=0) if origin is None else origin
        tick = float(self.time_base)
        self.shown = self.listed
        if stretch != WHOLE:
            self.shown = [time for time in self.listed if stretch.holds((time - self.origin) * tick)]
        if not self.shown:
            raise BadSample("corrupt_video", "it has no frames") if stretch == WHOLE else stretch.empty_error()

    def average_rate(self) -> float | None:
        """Of all that were listed, until the last one ends, in torchcodec's floating-point steps."""
        ticks, per_seconds = self.time_base.as_integer_ratio()
        seconds = self._end * ticks / per_seconds - self.listed[0] * ticks / per_seconds
        return len(self.listed) / seconds if seconds > 0 else None

    def keyframe_number(self, time: int) -> int:
        """Of the keyframe from which the frame at this time is decoded."""
        return 0 if self.are_counted else bisect_right(self.keyframes, (time, math.inf)) - 1

    def _list(self, packets: Iterable[Any], limits: Limits) -> list[int]:
        times = set()
        for number, packet in enumerate(packets, 1):
            check_frame_count(number, limits)
            if packet.is_corrupt:
                raise BadSample("corrupt_video", f"it is damaged or cut short at frame {number}")
            time = packet.dts if self.are_counted or packet.pts is None else packet.pts
            if time is None:
                raise BadSample("corrupt_video", f"frame {number} has no time")
            if packet.is_keyframe:
                self.keyframes.append(Keyframe(time, time if packet.dts is None else min(time, packet.dts)))
            # A cut made without re-encoding leaves frames that are hidden, or that lack their keyframe.
            if self.keyframes and time >= self.keyframes[0].shown_at and not packet.is_discard:
                times.add(time)
                self._end = max(self._end, time + (packet.duration or 0))
        self.keyframes.sort()
        return sorted(times)

    def _within(self, container: Any, stream: Any, stretch: Stretch, origin: int) -> Iterator[Any]:
        """From the keyframe before the stretch. No frame is shown before it is decoded, so that time ends it."""
        container.seek(origin + int(max(0, stretch.start - _SLACK_SECONDS) / self.time_base), stream=stream)
        end = origin + stretch.end / self.time_base
        for packet in packets_of(container, stream):
            if packet.dts is not None and packet.dts > end:
                return
            yield packet


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def check_frame_count(frames: int, limits: Limits) -> None:
    if frames > limits.clip_frames:
        raise BadSample("clip_too_long", limits.exceeded("clip_frames", "it has too many frames"))


def _from_header(file: BinaryIO, container: Any, stream: Any) -> Iterable[Any] | None:
    """An MP4's packets without their bytes. None if its index is not of all of them, as with fragments."""
    index = getattr(stream, "index_entries", ())  # Older versions of PyAV lack it.
    if "mp4" not in container.format.name or not (0 < len(index) == stream.frames and stream.average_rate):
        return None
    # Without a table of keyframes, the index takes every frame for one.
    if all(entry.is_keyframe for entry in index) and not stream.codec_context.codec.intra_only:
        return None
    if (offsets := composition_offsets(file, stream.index, len(index))) is None:
        return None
    times = [entry.timestamp for entry in index]
    times.append(times[0] + round(len(times) / stream.average_rate / stream.time_base))
    # An entry lasts only until the next read, which may move the index.
    packets = [
        _Packet(time + offset, time, following - time, entry.is_keyframe, entry.is_discard)
        for entry, offset, time, following in zip(index, offsets.tolist(), times, times[1:])
        if entry.size
    ]
    stored = packets_of(container, stream)
    if (first := next(stored, None)) is None:
        return ()
    if not (packets and first.pts is not None and first.dts == packets[0].dts):
        return chain([first], stored)
    shift = first.pts - packets[0].pts  # FFmpeg moves all times if some offsets are negative.
    packets[0] = packets[0]._replace(is_keyframe=first.is_keyframe)
    return (packet._replace(pts=packet.pts + shift) for packet in packets) if shift else packets
