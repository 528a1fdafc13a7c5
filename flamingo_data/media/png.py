"""Splits a PNG into its pixels and its metadata, since Pillow refuses a file whose metadata is large or damaged."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.common.limits import MB
from flamingo_data.media import fast_png
from flamingo_data.media.fast_png import MAGIC as MAGIC
from flamingo_data.media.orientation import EXIF_MARK, orientation_of

_CHUNK_HEAD = struct.Struct(">I4s")
_OF_THE_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_OF_THE_COLOURS = (b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP")
_USUAL_CHUNKS = re.compile(rb"IHDR(PLTE)?(tRNS)?(IDAT)+IEND")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_EXIF_AS_TEXT = (b"raw profile type exif", b"raw profile type app1")
_XMP = b"xml:com.adobe.xmp"
_MOST_TEXT_BYTES = 32 * MB
# Deflate packs about 1,000 bytes into one at most, so this much never unpacks to more than a strip or two.
_PACKED_BYTES_AT_ONCE = 8192


class Png:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._chunks: list[tuple[bytes, memoryview]] = []
        self._texts: dict[bytes, tuple[bytes, memoryview]] = {}
        view, position, kind = memoryview(data), len(MAGIC), b""
        while position + _CHUNK_HEAD.size <= len(data) and kind != b"IEND":
            length, kind = _CHUNK_HEAD.unpack_from(data, position)
            if not kind.isalpha():
                break
            chunk = view[position : position + length + 12]
            if kind in _TEXTS:
                self._texts.setdefault(bytes(chunk[8:88]).partition(b"\0")[0].lower(), (kind, chunk[8:-4]))
            elif kind in _OF_THE_PIXELS or kind in _OF_THE_COLOURS or kind in (b"eXIf", b"acTL"):
                self._chunks.append((kind, chunk))
            position += len(chunk)
        header = bytes(next(self._contents(b"IHDR"), b""))
        self.bits, self._is_interlaced = struct.unpack_from(">8xB3x?", header)

    def without_metadata(self) -> bytes:
        kept: list[bytes | memoryview] = [MAGIC, *(chunk for kind, chunk in self._chunks if kind in _OF_THE_PIXELS)]
        return self._data if sum(map(len, kept)) == len(self._data) else b"".join(kept)

    def names_colour_space(self) -> bool:
        """Whether it has a colour chunk. If so it is a picture, not a measurement, and white is its largest value."""
        return any(kind in _OF_THE_COLOURS for kind, _ in self._chunks)

    def code_points(self) -> bytes:
        """Its primaries and its transfer, by their numbers in ITU-T H.273, if it gives them."""
        return bytes(next(self._contents(b"cICP"), b"")[:2])

    def is_animated(self) -> bool:
        return int.from_bytes(next(self._contents(b"acTL"), b"")[:4], "big") > 1

    def orientation(self) -> int:
        exif = [*map(bytes, self._contents(b"eXIf")), self._text(b"exif")]
        for keyword in _EXIF_AS_TEXT:  # ImageMagick writes a name, a length, and then lines of hex.
            with suppress(ValueError, IndexError):
                exif.append(bytes.fromhex(self._text(keyword).split(None, 2)[2].decode()).removeprefix(EXIF_MARK))
        return orientation_of(exif, map(self._text, [_XMP]))

    def transparent_grey(self) -> int | None:
        """Of a grey image of up to 8 bits, on the scale of the decoded pixels."""
        key = next(self._contents(b"tRNS"), None)
        return None if key is None else int.from_bytes(key[:2], "big") * 255 // ((1 << self.bits) - 1)

    def can_stream(self) -> bool:
        return self.bits == 8 and not self._is_interlaced

    def samples(self, image: Image.Image) -> NDArray[np.uint8] | None:
        """The bytes that Pillow would load into `image`, which is this file, but sooner. None leaves it to Pillow."""
        kinds = b"".join(kind for kind, _ in self._chunks if kind in _OF_THE_PIXELS)
        if not (self.can_stream() and _USUAL_CHUNKS.fullmatch(kinds)):
            return None
        packed = b"".join(self._contents(b"IDAT"))
        return fast_png.decode(packed, image.height, image.width, len(image.getbands()))

    def strips(self, image: Image.Image, rows: int) -> Iterator[Image.Image]:
        """Decode so many rows at a time. `image` is this file, opened but not loaded."""
        row_bytes = 1 + image.width * len(image.getbands())
        above = bytes(row_bytes)
        for lines in self._unpacked(rows * row_bytes, image.height * row_bytes):
            # A row is stored as its difference from the row above, so each strip starts with that one, unfiltered.
            size = image.width, 1 + len(lines) // row_bytes
            strip = Image.frombytes(image.mode, size, zlib.compress(above + lines, 0), "zip", image.mode)
            above = b"\0" + strip.crop((0, strip.height - 1, *size)).tobytes()
            yield coloured_as(image, strip).crop((0, 1, *size))

    def _unpacked(self, step: int, total: int) -> Iterator[bytearray]:
        inflater, pending = zlib.decompressobj(), bytearray()
        for packed in self._contents(b"IDAT"):
            for start in range(0, len(packed), _PACKED_BYTES_AT_ONCE):
                pending += inflater.decompress(packed[start : start + _PACKED_BYTES_AT_ONCE])
                while len(pending) >= (size := min(step, total)):
                    yield pending[:size]
                    del pending[:size]
                    if not (total := total - size):
                        return
        raise EOFError("image file is truncated")

    def _contents(self, wanted: bytes) -> Iterator[memoryview]:
        return (chunk[8:-4] for kind, chunk in self._chunks if kind == wanted)

    def _text(self, keyword: bytes) -> bytes:
        if keyword not in self._texts:
            return b""
        kind, content = self._texts[keyword]
        text = bytes(content[len(keyword) + 1 :])
        is_packed = kind == b"zTXt" or (kind == b"iTXt" and text[:1] != b"\0")
        if kind != b"tEXt":
            text = text[1:] if kind == b"zTXt" else text[2:].split(b"\0", 2)[-1]
        try:
            return zlib.decompressobj().decompress(text, _MOST_TEXT_BYTES) if is_packed else text
        except zlib.error:
            return b""


def coloured_as(file: Image.Image, pixels: Image.Image) -> Image.Image:
    """Give `pixels`, which were decoded apart from `file`, its palette and its transparency."""
    if file.palette:
        pixels.putpalette(file.palette)
    pixels.info = file.info
    return pixels
