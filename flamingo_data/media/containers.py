"""Whether a video file is as long as its container says. FFmpeg plays a cut-off one as a shorter clip."""

from __future__ import annotations

import io
import struct
from typing import BinaryIO

_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_LONGEST_HEADER = 16
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF


def is_cut_short(file: BinaryIO, most_parts: int) -> bool:
    """Looks at the headers of up to `most_parts` parts, and leaves the file at its start."""
    size, head = file.seek(0, io.SEEK_END), _header(file, 0)
    if head.startswith(_EBML_MAGIC):
        is_cut = _is_matroska_cut(file, size, most_parts)
    elif head.startswith(b"RIFF"):
        stated = int.from_bytes(head[4:8], "little")
        is_cut = stated != _UNKNOWN_RIFF_SIZE and 8 + stated > size
    else:
        is_cut = head[4:8] == b"ftyp" and _is_mp4_cut(file, size, most_parts)
    file.seek(0)
    return is_cut


def _header(file: BinaryIO, position: int) -> bytes:
    file.seek(position)
    return file.read(_LONGEST_HEADER).ljust(_LONGEST_HEADER, b"\0")


def _is_matroska_cut(file: BinaryIO, size: int, most_parts: int) -> bool:
    """A live recording states no length for its segment or clusters, so those are entered and not jumped."""
    position, end = 0, size
    for _ in range(most_parts):
        if position >= end:
            break
        header = _header(file, position)
        # The first set bit of a number tells how many bytes it has.
        id_bytes = 9 - header[0].bit_length()
        size_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or size_bytes > 8:  # Such as the zeros that end an unfinished download.
            return True
        unknown = (1 << 7 * size_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + size_bytes], "big") & unknown
        position += id_bytes + size_bytes
        if length != unknown and header.startswith(_SEGMENT):
            end = position + length
        elif length != unknown:
            position += length
    return max(position, end) > size


def _is_mp4_cut(file: BinaryIO, size: int, most_parts: int) -> bool:
    position = 0
    for _ in range(most_parts):
        length, kind, long_length = struct.unpack(">I4sQ", _header(file, position))
        length = long_length if length == 1 else length
        if length < 8:  # The file's end, or a box that runs to it.
            break
        position += length
        if position > size:
            return kind in (b"mdat", b"moof")  # Cameras append data that is no box.
    return False
