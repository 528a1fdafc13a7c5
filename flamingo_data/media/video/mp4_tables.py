"""The one table of an MP4 that FFmpeg's index leaves out: how long after its decoding each frame is shown."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

_BOX = struct.Struct(">I4sQ")
# A header has dozens. Only damage gives more.
_MOST_BOXES = 1000


def composition_offsets(file: BinaryIO, track: int, frames: int) -> NDArray[np.int64] | None:
    """For each frame of the `track`th track, in decoding order. None if the table is not one of `frames` frames."""
    position = file.tell()
    try:
        movie = next(_boxes(file, range(file.seek(0, 2)), b"moov"))
        box = [*_boxes(file, movie, b"trak")][track]
        for kind in (b"mdia", b"minf", b"stbl"):
            box = next(_boxes(file, box, kind))
        if (table := next(_boxes(file, box, b"ctts"), None)) is None:
            return np.zeros(frames, np.int64)
        file.seek(table.start + 8)  # After its version and its length.
        counts, offsets = np.frombuffer(file.read(8 * min(len(table) // 8 - 1, frames)), ">i4").reshape(-1, 2).T
        return np.repeat(offsets.astype(np.int64), counts) if counts.sum() == frames else None
    except (StopIteration, IndexError, ValueError):
        return None
    finally:
        file.seek(position)  # FFmpeg reads on from where it was.


def _boxes(file: BinaryIO, within: range, wanted: bytes) -> Iterator[range]:
    """Where the content of each box of one kind lies."""
    position = within.start
    for _ in range(_MOST_BOXES):
        file.seek(position)
        length, kind, long_length = _BOX.unpack(file.read(_BOX.size).ljust(_BOX.size, b"\0"))
        header, length = (16, long_length) if length == 1 else (8, length)
        if length < header or position + length > within.stop:
            return
        if kind == wanted:
            yield range(position + header, position + length)
        position += length
