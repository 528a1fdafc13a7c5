"""Whether a video file is as long as its container says. FFmpeg plays a cut-off one as a shorter clip."""

from __future__ import annotations

import io
import struct
from collections import Counter
from enum import Enum, auto
from typing import BinaryIO

_EBML_MAGIC = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"
_LONGEST_HEADER = 16
_FIRST_PARTS = 4
_UNKNOWN_RIFF_SIZES = (0, 0xFFFFFFFF)
# By version: the bytes before the first fragment, and the number of entries.
_SIDX_HEADS = (struct.Struct(">24xI2xH"), struct.Struct(">28xQ2xH"))
_SIDX_ENTRY = struct.Struct(">I8x")


class Length(Enum):
    WHOLE = auto()
    CUT_SHORT = auto()
    #: A live recording that ends between two of its parts. Nothing in it tells whether more followed.
    UNSTATED = auto()


def check_length(file: BinaryIO, most_parts: int, *, for_a_stretch: bool = False) -> Length:
    """Compare the file's size with its headers, reading up to `most_parts` of them. The file is left at its start."""
    size, head = file.seek(0, io.SEEK_END), _header(file, 0)
    # Matroska has a header every few seconds. Past the first, they only tell an unfinished download, as its end does.
    if for_a_stretch and head.startswith(_EBML_MAGIC) and any(_header(file, max(0, size - _LONGEST_HEADER))):
        most_parts = min(most_parts, _FIRST_PARTS)
    check = _check_matroska if head.startswith(_EBML_MAGIC) else _check_avi if head.startswith(b"RIFF") else _check_mp4
    length = check(file, size, most_parts)
    file.seek(0)
    return length


def _header(file: BinaryIO, position: int, size: int = _LONGEST_HEADER) -> bytes:
    file.seek(position)
    return file.read(size).ljust(size, b"\0")


def _check_matroska(file: BinaryIO, size: int, most_parts: int) -> Length:
    """A live recording states no length for its segment or clusters, so those are entered and not jumped."""
    position, end, length_if_whole = 0, size, Length.UNSTATED
    for _ in range(most_parts):
        if position >= end:
            break
        header = _header(file, position)
        # The first set bit of a number tells how many bytes it has.
        id_bytes = 9 - header[0].bit_length()
        size_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or size_bytes > 8:  # Such as the zeros that end an unfinished download.
            return Length.CUT_SHORT
        unknown = (1 << 7 * size_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + size_bytes], "big") & unknown
        position += id_bytes + size_bytes
        if length != unknown and header.startswith(_SEGMENT):
            end, length_if_whole = position + length, Length.WHOLE
        elif length != unknown:
            position += length
    return Length.CUT_SHORT if max(position, end) > size else length_if_whole


def _check_avi(file: BinaryIO, size: int, most_parts: int) -> Length:
    """Past a gigabyte, an AVI goes on in further RIFF chunks."""
    position = 0
    for _ in range(most_parts):
        kind, length = struct.unpack_from("<4sI", _header(file, position))
        if kind != b"RIFF":
            break
        if length in _UNKNOWN_RIFF_SIZES:
            return Length.UNSTATED
        if position + 8 + length > size:
            return Length.CUT_SHORT
        position += 8 + length + length % 2
    return Length.WHOLE


def _check_mp4(file: BinaryIO, size: int, most_parts: int) -> Length:
    """A file of fragments states its end only if it has an index: `sidx` before them, or `mfra` after."""
    position, indexed_end, last = 0, 0, b""
    kinds: Counter[bytes] = Counter()
    for _ in range(most_parts):
        length, kind, long_length = struct.unpack(">I4sQ", _header(file, position))
        length = long_length if length == 1 else length
        if length == 0 and kind == b"mdat":  # It runs to the file's end.
            last = kind
        if length < 8:
            break
        if position + length > size:  # Cameras append data that is no box.
            if kind in (b"mdat", b"moof"):
                return Length.CUT_SHORT
            break
        if kind == b"sidx" and b"moof" not in kinds:
            indexed_end = max(indexed_end, position + length + _indexed_bytes(file, position, length))
        kinds[kind] += 1
        position, last = position + length, kind
    if last == b"moof" or indexed_end > size:
        return Length.CUT_SHORT
    # A live stream has an index for each fragment, which says nothing of the next.
    is_stated = b"moof" not in kinds or b"mfra" in kinds or (indexed_end >= position and kinds[b"moof"] > 1)
    return Length.WHOLE if is_stated else Length.UNSTATED


def _indexed_bytes(file: BinaryIO, position: int, length: int) -> int:
    """How far the fragments that a `sidx` box lists reach past its end."""
    head = _header(file, position, _SIDX_HEADS[1].size)
    layout = _SIDX_HEADS[head[8] > 0]
    gap, count = layout.unpack_from(head)
    count = min(count, max(0, length - layout.size) // _SIDX_ENTRY.size)
    entries = _header(file, position + layout.size, count * _SIDX_ENTRY.size)
    return gap + sum(size & 0x7FFFFFFF for (size,) in _SIDX_ENTRY.iter_unpack(entries))
