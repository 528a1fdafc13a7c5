"""Image bytes to upright RGB pixels. Limits are checked from the header, before any pixel is decoded."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Union

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media.depths import to_rgb as to_rgb
from flamingo_data.media.image_file import ImageFile
from flamingo_data.media.orientation import may_rotate

try:
    from flamingo_data.media import _kernel as kernel
except ImportError:
    kernel = None  # type: ignore[assignment]

Pixels = NDArray[np.uint8]
Bytes = Union[bytes, memoryview]

_JPEG_MAGIC = b"\xff\xd8\xff"
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEGMENT_MARKERS = frozenset([*range(0xC0, 0xD0), *range(0xDB, 0xFF)])
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")


class Decoded(NamedTuple):
    pixels: Pixels  # (H, W, 3)
    #: The image's own size, which `pixels` is below if it was decoded at a reduced scale.
    height: int
    width: int


def decode_image(data: Bytes, limits: Limits, least_side: int = 0, *, page: int = 0) -> Decoded:
    """Decode, or raise `BadSample`. Given `least_side`, a JPEG may come at a reduced scale no smaller than that."""
    if page:
        return decode_reduced(data, limits, least_side, page=page)
    return decode_sized(data, plain_jpeg_size(data, limits), limits, least_side)


def plain_jpeg_size(data: Bytes, limits: Limits) -> tuple[int, int] | None:
    """The first step of `decode_image`: height and width, if it is a JPEG that libjpeg-turbo can take as it is."""
    if size := (kernel is not None and kernel.upright_jpeg_size(data)) or _frame_size(data):
        check_size(*size, limits)
    return size


def decode_sized(data: Bytes, size: tuple[int, int] | None, limits: Limits, least_side: int) -> Decoded:
    """The second step of `decode_image`, given the result of `plain_jpeg_size`. A plain JPEG runs almost no Python."""
    try:
        if size:
            return Decoded(_reduced(data, *size, least_side) if least_side else simplejpeg.decode_jpeg(data), *size)
    except ValueError:  # Pillow can tell libjpeg-turbo's harmless complaints from real damage.
        pass
    return decode_reduced(data, limits, least_side)


def _reduced(data: Bytes, height: int, width: int, least_side: int) -> Pixels:
    # libjpeg-turbo has other factors too, but without SIMD.
    factor = next((factor for factor in (8, 4, 2) if min(height, width) >= factor * least_side), 1)
    pixels = simplejpeg.decode_jpeg(data, min_height=-(-height // factor), min_width=-(-width // factor))
    # A last row or column that is mostly padding would stretch the picture.
    return pixels[: round(height / factor), : round(width / factor)]


def decode_reduced(data: Bytes, limits: Limits, needed_side: int, *, page: int = 0) -> Decoded:
    """Decode any format with Pillow.

    Given the side that it will be resized to, a giant image comes at a reduced scale.
    """
    with _as_bad_sample():
        file = ImageFile(bytes(data), page)
        height, width = file.size()
        check_size(height, width, limits)
        return Decoded(file.pixels(needed_side), height, width)


def image_size(data: Bytes, limits: Limits, *, page: int = 0) -> tuple[int, int]:
    """Height and width when upright, from the header alone."""
    with _as_bad_sample():
        height, width = (not page and _frame_size(data)) or ImageFile(bytes(data), page).size()
    check_size(height, width, limits)
    return height, width


def image_format(data: Bytes) -> str:
    """Pillow's name for it, such as `PNG`. Raises `BadSample` if its header is not that of an image that we read."""
    with _as_bad_sample():
        return "JPEG" if _frame_size(data) else ImageFile(bytes(data)).format


def count_pages(data: Bytes) -> int:
    with _as_bad_sample():
        return ImageFile(bytes(data)).pages


@contextmanager
def _as_bad_sample() -> Iterator[None]:
    try:
        yield
    except (BadSample, MemoryError):
        raise
    except Image.DecompressionBombError:  # A few of Pillow's decoders insist on its process-wide limit.
        advice = "raise both limits.pixels and PIL.Image.MAX_IMAGE_PIXELS to allow it"
        raise BadSample("image_too_large", f"it has more pixels than Pillow decodes; {advice}") from None
    except Exception as error:  # Pillow's decoders raise nearly every built-in type on damaged input.
        raise BadSample("corrupt_image", str(error) or type(error).__name__) from None


def check_size(height: int, width: int, limits: Limits) -> None:
    if height * width > limits.pixels:
        raise BadSample("image_too_large", limits.exceeded("pixels", f"it has {width}x{height} pixels"))
    if max(height, width) > limits.aspect_ratio * min(height, width):
        raise BadSample("extreme_aspect_ratio", limits.exceeded("aspect_ratio", f"it has {width}x{height} pixels"))


def _frame_size(data: Bytes) -> tuple[int, int] | None:
    """Height and width of an 8-bit grey or colour JPEG that needs no rotation; None for anything else."""
    if data[:3] != _JPEG_MAGIC:
        return None
    position, size = 2, None
    try:
        while True:
            lead, marker, length = _SEGMENT.unpack_from(data, position)
            if marker == _START_OF_SCAN:
                return size
            if lead != 0xFF or marker not in _SEGMENT_MARKERS:  # The decoder might find another size than we do.
                return None
            if marker in _FRAME_MARKERS:
                bits, height, width, channels = _FRAME.unpack_from(data, position + 4)
                if size or not (bits == 8 and channels in (1, 3) and height and width):
                    return None
                size = height, width
            if marker == _APP1 and may_rotate(bytes(data[position + 4 : position + 2 + length])):
                return None
            position += 2 + length
    except struct.error:
        return None
