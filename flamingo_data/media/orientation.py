"""Reads which way up a picture is stored. Only that tag is parsed, so errors in other metadata cannot hide it."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from contextlib import suppress

from PIL import Image

EXIF_MARK = b"Exif\0\0"
ORIENTATION_TAG = 0x0112
UPRIGHT = 1

_IN_XMP = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])""")
_TEXT = 2
# The standard asks for a short, but writers use every type that fits.
_LAYOUT_BY_TYPE = {1: "B", _TEXT: "B", 3: "H", 4: "I", 6: "B", 7: "B", 8: "H", 9: "I"}
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orientation_of(exif_blocks: Iterable[bytes], xmp_blocks: Iterable[bytes]) -> int:
    """EXIF's number from 1 to 8. XMP counts only where EXIF is silent."""
    return next(filter(None, map(_in_exif, exif_blocks)), 0) or next(filter(None, map(_in_xmp, xmp_blocks)), UPRIGHT)


def may_rotate(segment: bytes) -> bool:
    """Whether the content of a JPEG's APP1 segment asks for a turn or a flip."""
    return (_in_exif(segment) if segment.startswith(EXIF_MARK[:5]) else _in_xmp(segment)) > UPRIGHT


def swaps_sides(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def reverses_rows(orientation: int) -> bool:
    """Whether the first stored row ends up at the bottom or on the right."""
    return orientation in (3, 4, 6, 7)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def _in_exif(block: bytes) -> int:
    start = 0
    while block.startswith(EXIF_MARK[:5], start):  # Some writers repeat the mark.
        start += len(EXIF_MARK)
    order = "<" if block.startswith(b"II", start) else ">"
    with suppress(struct.error):
        directory = start + struct.unpack_from(f"{order}I", block, start + 4)[0]
        for index in range(struct.unpack_from(f"{order}H", block, directory)[0]):
            tag, kind, _, field = struct.unpack_from(f"{order}HHI4s", block, directory + 2 + 12 * index)
            if tag == ORIENTATION_TAG and kind in _LAYOUT_BY_TYPE:
                value: int = struct.unpack_from(order + _LAYOUT_BY_TYPE[kind], field)[0]
                value -= ord("0") if kind == _TEXT else 0
                return value if 1 <= value <= 8 else UPRIGHT
    return 0


def _in_xmp(block: bytes) -> int:
    match = _IN_XMP.search(block)
    return int(match[1]) if match else 0
