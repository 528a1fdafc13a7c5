"""H.264 clips whose frames show their own number, as bands that survive compression and resizing."""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from fractions import Fraction
from functools import cache

import av
import numpy as np

BITS = 10
_FORMATS = {"mp4": "mp4", "mov": "mov", "mkv": "matroska", "webm": "webm", "avi": "avi"}


def numbered_frame(number: int, height: int = 48, width: int = 80) -> np.ndarray:
    """(H, W, 3). Each band is one bit, lowest at the top, so a centre crop of the sides keeps the number."""
    bits = (number >> (np.arange(height) * BITS // height)) & 1
    return np.broadcast_to((bits * 200 + 28).astype(np.uint8)[:, None, None], (height, width, 3)).copy()


def number_of(frame) -> int:
    """The number in one (H, W, 3) uint8 frame whose full height was kept."""
    height, width = frame.shape[:2]
    rows = ((np.arange(BITS) + 0.5) * height / BITS).astype(int)
    return int(((np.asarray(frame)[rows, width // 2, 1] > 127) << np.arange(BITS)).sum())


def numbers_of(video) -> list[int]:
    """The numbers in a (C, T, H, W) video, which is uint8 or in [-1, 1]."""
    video = np.asarray(video)
    video = video if video.dtype == np.uint8 else (video + 1) * 127.5
    return [number_of(frame) for frame in video.transpose(1, 2, 3, 0)]


@cache
def clip(frames: int = 40, height: int = 48, width: int = 80, *, first: int = 0, rotation: int = 0, **options) -> bytes:
    """A clip that a player shows as `height` by `width`, numbered from `first`. `options` are those of `encode`.

    With `rotation` (degrees counter-clockwise), it is stored turned, with the metadata that turns it back.
    """
    pictures = [np.rot90(numbered_frame(first + index, height, width), -rotation // 90) for index in range(frames)]
    data = encode(pictures, **options)
    cos, sin = round(np.cos(np.radians(rotation))), round(np.sin(np.radians(rotation)))
    return with_display_matrix(data, cos, -sin, sin, cos) if rotation else data


def encode(
    pictures: Sequence[np.ndarray],
    *,
    fps: int | Fraction = 24,
    milliseconds: Sequence[int] | None = None,
    suffix: str = "mp4",
    codec: str = "libx264",
    keyframe_interval: int = 12,
    x264: str = "",
    **codec_settings,
) -> bytes:
    """`milliseconds` gives each frame a time of its own, for a variable frame rate. H.264 has B-frames."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=_FORMATS[suffix]) as container:
        parameters = f"keyint={keyframe_interval}:scenecut=0:bframes=3:b-adapt=0:{x264}"
        options = {"preset": "veryfast", "x264-params": parameters} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.height, stream.width = pictures[0].shape[:2]
        time_base = Fraction(1, 1000) if milliseconds else 1 / Fraction(fps)
        settings = {"pix_fmt": "yuv420p", "gop_size": keyframe_interval, "time_base": time_base, "thread_count": 1}
        for name, value in {**settings, **codec_settings}.items():
            setattr(stream.codec_context, name, value)
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, frame.time_base = milliseconds[index] if milliseconds else index, time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def with_display_matrix(mp4: bytes, a: int, b: int, c: int, d: int) -> bytes:
    """Set the matrix in the track header, as a phone does."""
    start = mp4.rindex(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    return mp4[:start] + matrix + mp4[start + len(matrix) :]
