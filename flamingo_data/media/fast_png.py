"""PNG pixels through libdeflate and libpng, over twice as fast as Pillow's. They come with the extra `png`."""

from __future__ import annotations

import logging
import struct
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger("flamingo_data")

MAGIC = b"\x89PNG\r\n\x1a\n"

# By the bytes in a pixel. A palette's indices pass for grey.
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
# Only zlib holds a stream to a smaller window that its first byte states.
_FULL_WINDOW = b"\x78"


@cache
def codecs() -> Any:
    """`imagecodecs`, or None if it is not installed."""
    try:
        import imagecodecs
    except ImportError:
        logger.info("Pillow decodes PNGs. That is over twice as fast after: pip install 'flamingo_data[png]'")
        return None
    return imagecodecs


def decode(packed: bytes, height: int, width: int, channels: int) -> NDArray[np.uint8] | None:
    """The samples in the joined IDAT chunks of an 8-bit PNG that is not interlaced.

    It returns None for all but flawless data, so that Pillow alone judges damage.
    """
    if not (codecs() and packed.startswith(_FULL_WINDOW)):
        return None
    size = height * (1 + width * channels)
    header = struct.pack(">IIBB3x", width, height, 8, _COLOUR_TYPES[channels])
    try:
        # libpng's own inflater is slow, so it gets the rows uncompressed, and only undoes their filters.
        if len(rows := codecs().deflate_decode(packed, out=size)) != size:
            return None
        stored = codecs().deflate_encode(rows, level=0)
        return codecs().png_decode(
            b"".join([MAGIC, *_chunk(b"IHDR", header), *_chunk(b"IDAT", stored), *_chunk(b"IEND")])
        )
    except RuntimeError:  # The base of each codec's error.
        return None


def _chunk(kind: bytes, content: bytes = b"") -> list[bytes]:
    checksum = codecs().deflate_crc32(content, codecs().deflate_crc32(kind))
    return [struct.pack(">I", len(content)), kind, content, struct.pack(">I", checksum)]
