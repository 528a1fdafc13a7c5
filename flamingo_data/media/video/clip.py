"""Exact, upright frames of a clip by number, decoding no more of it than they need."""

from __future__ import annotations

import errno
import io
import struct
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from fractions import Fraction
from functools import cache
from typing import Any, BinaryIO, Callable, Literal, NamedTuple, Protocol, Union

import numpy as np

from flamingo_data.common import checks
from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, StoreError
from flamingo_data.media.decoding import Pixels, check_size
from flamingo_data.media.notes import note
from flamingo_data.media.video.colours import RgbConverter, peak_nits
from flamingo_data.media.video.containers import Length, check_length
from flamingo_data.media.video.times import WHOLE, FrameTimes, Stretch, packets_of

# FFmpeg picks a demuxer by content, and some (HLS, DASH, concat) open whatever the content names.
_SELF_CONTAINED = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none", "enable_drefs": "0"}
# Decoders count the padding of their buffers against `max_pixels`.
_PIXEL_HEADROOM = 2


class Seekable(Protocol):
    """A `Path`, or a file in a store."""

    def open(self, mode: Literal["rb"], /) -> AbstractContextManager[BinaryIO]: ...
    def __hash__(self) -> int: ...


#: A file, its bytes, or what reads them.
Content = Union[Seekable, bytes, Callable[[], bytes]]


class _Orientation(NamedTuple):
    """What makes stored pixels upright: swap the axes or not, then step through each forward or backward."""

    transposed: bool = False
    row_step: int = 1
    column_step: int = 1


class Clip:
    """An MP4, MOV, MKV, WebM or AVI file, or a stretch of one. Anything wrong with its content raises `BadSample`.

    Making one lists the frames' times, and decodes one frame to learn its colours and which way is up. It keeps nothing
    open, so it may wait and be pickled.
    """

    def __init__(self, source: Content, limits: Limits, stretch: Stretch = WHOLE) -> None:
        self._source, self._limits, self._is_stretch = source, limits, stretch != WHOLE
        with self._opened(checks_length=True) as (file, container, stream):
            converter = RgbConverter(load_av(), stream.codec_context)
            check_frame_size(stream.codec_context.height, stream.codec_context.width, limits)
            self._listing = listing = FrameTimes(file, container, stream, stretch, limits)
            self._times, self._time_base = listing.shown, listing.time_base
            #: When its first frame appears in the file.
            self.start_seconds = float((self._times[0] - listing.origin) * self._time_base)
            #: Whether frames are evenly spaced in time. If not, `fps` is their average rate.
            self.constant_rate, self.fps = self._rate(stream)
            #: As processors take it from their decoder. It counts how long the last frame stays.
            self.average_fps = (None if self._is_stretch else listing.average_rate()) or self.fps
            with closing(self._decode(container, stream, self._times[:1])) as frames:
                first = next(frames)
            converter.check(first)
            self._peak_nits = peak_nits(first)
            self._orientation = _orientation_of(first)
            square_width = max(1, round(first.width * (stream.sample_aspect_ratio or 1)))
        self._stored_size = first.height, square_width
        check_frame_size(*self._stored_size, limits)
        check_size(*self._stored_size, limits)
        #: As a player shows it: upright, with square pixels.
        self.height, self.width = self._stored_size[:: -1 if self._orientation.transposed else 1]

    def __len__(self) -> int:
        return len(self._times)

    def seconds(self, index: int) -> Fraction:
        """When a frame appears, counted from the first."""
        return (self._times[index] - self._times[0]) * self._time_base

    def frames(self, indices: Iterable[int]) -> Iterator[tuple[int, Pixels]]:
        """Yield each distinct index with its (H, W, 3) RGB pixels, in rising order, one frame in memory at a time."""
        wanted = sorted(set(indices))
        if wanted and not 0 <= wanted[0] <= wanted[-1] < len(self):
            raise IndexError(f"Frames {wanted[0]} to {wanted[-1]} were asked of a clip of {len(self)}.")
        times, (height, width) = [self._times[index] for index in wanted], self._stored_size
        transposed, row_step, column_step = self._orientation
        with self._opened() as (_, container, stream), closing(self._decode(container, stream, times)) as frames:
            convert = RgbConverter(load_av(), stream.codec_context)
            for index, frame in zip(wanted, frames):
                pixels = convert(frame, height, width, self._peak_nits)
                yield index, (pixels.swapaxes(0, 1) if transposed else pixels)[::row_step, ::column_step]

    @contextmanager
    def _opened(self, checks_length: bool = False) -> Iterator[tuple[BinaryIO, Any, Any]]:
        av, source = load_av(), fetch(self._source)
        bounded = {"max_pixels": str(min(_PIXEL_HEADROOM * self._limits.frame_pixels, 2**31 - 1))}
        options = {"options": bounded, "container_options": _SELF_CONTAINED, "metadata_errors": "ignore"}
        try:
            # FFmpeg gets an open file and never a name, which it would take for a URL if it looked like one.
            with ExitStack() as stack:
                file = io.BytesIO(source) if isinstance(source, bytes) else stack.enter_context(source.open("rb"))
                most = self._limits.clip_frames
                length = check_length(file, most, for_a_stretch=self._is_stretch) if checks_length else None
                if length is Length.CUT_SHORT:
                    raise BadSample("corrupt_video", "it is cut short or damaged; copy it again")
                container = stack.enter_context(av.open(file, "r", **options))
                cover_art = av.stream.Disposition.attached_pic
                stream = next((each for each in container.streams.video if not each.disposition & cover_art), None)
                if stream is None or stream.codec_context is None:
                    raise BadSample("corrupt_video", "it has no video stream that FFmpeg can decode")
                stream.codec_context.thread_count = 1  # The loader's pool is already as wide as the user wants.
                stream.codec_context.options = dict(bounded)
                yield file, container, stream
                if length is Length.UNSTATED:
                    note("clip_length_unstated", source)
        except av.FFmpegError as error:
            raise BadSample("corrupt_video", f"it is no whole MP4, MOV, MKV, WebM or AVI: {error.strerror}") from None
        except StoreError:
            raise
        except FileNotFoundError:
            raise BadSample("missing_file", f"there is no file {source!s}") from None
        except (OSError, ValueError, OverflowError) as error:
            if getattr(error, "errno", errno.EINVAL) == errno.EINVAL:  # The content led to an impossible seek.
                raise BadSample("corrupt_video", str(error)) from None
            raise StoreError(f"Cannot read {source!s}: {error}. Check its permissions and its mount.") from None

    def _rate(self, stream: Any) -> tuple[bool, float]:
        ticks = np.array(self._times, np.float64) - self._times[0]
        for stated in (stream.guessed_rate, stream.average_rate):
            ticks_per_frame = float(1 / (stated * self._time_base)) if stated else 0
            # Containers round times to their own clock, such as whole milliseconds.
            slack = min(1, ticks_per_frame / 4)
            if stated and np.abs(ticks - np.arange(len(self)) * ticks_per_frame).max() <= slack:
                return True, float(stated)
        if len(self) == 1:
            return True, float("nan")
        return len(set(np.diff(ticks))) == 1, float((len(self) - 1) / self.seconds(-1))

    def _decode(self, container: Any, stream: Any, times: list[int]) -> Generator[Any, None, None]:
        """Yield the frame that is shown at each of these rising times."""
        listing, runs = self._listing, dict[int, list[int]]()
        for time in times:
            runs.setdefault(listing.keyframe_number(time), []).append(time)
        for keyframe, run in runs.items():
            pending = deque(run)
            # Some "keyframes" only start a gradual refresh. What they cannot give is decoded from the beginning.
            for start in dict.fromkeys([keyframe, 0]):
                frames = self._frames_from(container, stream, start, set(pending))
                for time, frame in zip(listing.listed, frames) if listing.are_counted else ((f.pts, f) for f in frames):
                    if time == pending[0]:
                        yield frame
                        pending.popleft()
                    if not pending:
                        break
                if not pending:
                    break
            else:
                seconds = float((pending[0] - listing.origin) * self._time_base)
                raise BadSample("corrupt_video", f"the frame at {seconds:.2f} seconds cannot be decoded")

    def _frames_from(self, container: Any, stream: Any, keyframe: int, wanted: set[int]) -> Iterator[Any]:
        """Yield frames until the wanted times are covered. Damage ends them early: FFmpeg would smear over it."""
        decoder, are_counted = stream.codec_context, self._listing.are_counted
        # In H.264, a frame that none refers to says so. Other codecs' flags do not promise as much.
        may_skip = decoder.name == "h264" and not are_counted
        start, seek_time = self._listing.keyframes[keyframe]
        container.seek(seek_time, stream=stream)
        started, unsent = False, set(self._listing.listed[-1:] if are_counted else wanted)
        for packet in packets_of(container, stream):
            if are_counted or packet.pts is None:
                packet.pts = packet.dts
            # A seek may land early, and the frames that an open GOP shows before its keyframe need the one before.
            started = started or packet.pts == start
            if not started or packet.pts is None or packet.pts < start:
                continue
            if may_skip:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            unsent.discard(packet.pts)
            frames = decoder.decode(packet) + ([] if unsent else decoder.decode(None))
            if any(frame.is_corrupt for frame in frames):
                return
            yield from frames
            if not unsent:
                return


def check_frame_size(height: int, width: int, limits: Limits, subject: str = "it has") -> None:
    if height * width > limits.frame_pixels:
        raise BadSample("frame_too_large", limits.exceeded("frame_pixels", f"{subject} {width}x{height} pixels"))


@cache
def load_av() -> Any:
    return checks.import_extra("av", "video", "Reading video")


def fetch(content: Content) -> bytes | Seekable:
    return content() if callable(content) else content


def _orientation_of(frame: Any) -> _Orientation:
    """The display matrix, to the nearest quarter turn. It takes a stored (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return _Orientation(transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)


def evenly_spaced(length: int, count: int) -> list[int]:
    """`count` indices below `length`, both ends included, rounded down."""
    return [index * (length - 1) // max(1, count - 1) for index in range(count)]
