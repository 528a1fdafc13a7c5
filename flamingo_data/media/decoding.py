"""Image bytes to upright RGB pixels. Limits are checked from the header, before any pixel is decoded."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Union

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image, ImageOps

from flamingo_data.errors import BadSample
from flamingo_data.limits import Limits
from flamingo_data.media.formats import PILLOW_FORMATS

Pixels = NDArray[np.uint8]
Bytes = Union[bytes, memoryview]

_JPEG_MAGIC = b"\xff\xd8\xff"
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEGMENT_MARKERS = frozenset([*range(0xC0, 0xD0), *range(0xDB, 0xFF)])
_APP1 = 0xE1
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_ORIENTATION = 0x0112


class Decoded(NamedTuple):
    pixels: Pixels  # (H, W, 3)
    #: The image's own size, which `pixels` is below if it was decoded at a reduced scale.
    height: int
    width: int


def decode_image(data: Bytes, limits: Limits, least_side: int = 0) -> Decoded:
    """Decode, or raise `BadSample`. Given `least_side`, a JPEG may come at a reduced scale no smaller than that."""
    return decode_sized(data, plain_jpeg_size(data, limits), limits, least_side)


def plain_jpeg_size(data: Bytes, limits: Limits) -> tuple[int, int] | None:
    """The first step of `decode_image`: height and width, if it is a JPEG that libjpeg-turbo can take as it is."""
    if size := _frame_size(data):
        check_size(*size, limits)
    return size


def decode_sized(data: Bytes, size: tuple[int, int] | None, limits: Limits, least_side: int) -> Decoded:
    """The second step, which for a plain JPEG runs next to no Python."""
    try:
        if size:
            return Decoded(_reduced(data, *size, least_side) if least_side else simplejpeg.decode_jpeg(data), *size)
    except ValueError:  # Pillow can tell libjpeg-turbo's harmless complaints from real damage.
        pass
    pixels = np.asarray(open_image(data, limits))
    return Decoded(pixels, *pixels.shape[:2])


def _reduced(data: Bytes, height: int, width: int, least_side: int) -> Pixels:
    # libjpeg-turbo has other factors too, but without SIMD.
    factor = next((factor for factor in (8, 4, 2) if min(height, width) >= factor * least_side), 1)
    pixels = simplejpeg.decode_jpeg(data, min_height=-(-height // factor), min_width=-(-width // factor))
    # A last row or column that is mostly padding would stretch the picture.
    return pixels[: round(height / factor), : round(width / factor)]


def open_image(data: Bytes, limits: Limits) -> Image.Image:
    """Decode any supported format with Pillow, to an upright RGB image."""
    with _as_bad_sample():
        image = _identify(bytes(data))
        check_size(image.height, image.width, limits)
        image.load()
        return to_rgb(_upright(image))


def image_size(data: Bytes, limits: Limits) -> tuple[int, int]:
    """Height and width when upright, from the header alone."""
    with _as_bad_sample():
        height, width = _frame_size(data) or _upright_size(_identify(bytes(data)))
    check_size(height, width, limits)
    return height, width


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


def to_rgb(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits, and lay anything transparent on white."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def check_size(height: int, width: int, limits: Limits) -> None:
    if height * width > limits.pixels:
        raise BadSample("image_too_large", limits.exceeded("pixels", f"it has {width}x{height} pixels"))
    if max(height, width) > limits.aspect_ratio * min(height, width):
        raise BadSample("extreme_aspect_ratio", limits.exceeded("aspect_ratio", f"it has {width}x{height} pixels"))


def _identify(data: bytes) -> Image.Image:
    # `Image.open` would apply Pillow's process-wide pixel limit in place of ours.
    Image.init()
    for name in PILLOW_FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(data[:16]) is True:
            return factory(io.BytesIO(data), "")
    raise BadSample("corrupt_image", f"it is no known kind of image; it starts with {data[:16]!r}")


def _upright(image: Image.Image) -> Image.Image:
    try:
        if image.getexif().get(_ORIENTATION, 1) != 1:
            return ImageOps.exif_transpose(image) or image
    except Exception:  # Broken metadata is common, and no reason to lose good pixels.
        pass
    return image


def _upright_size(image: Any) -> tuple[int, int]:
    # Only some versions of Pillow have turned a TIFF's size already.
    width, height = (image.tag_v2[256], image.tag_v2[257]) if image.format == "TIFF" else image.size
    with suppress(Exception):  # As in `_upright`. A PNG's own `getexif` would decode it.
        if Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8):
            return width, height
    return height, width


def _frame_size(data: Bytes) -> tuple[int, int] | None:
    """Height and width of an 8-bit grey or colour JPEG that needs no rotation; None for anything else."""
    if data[:3] != _JPEG_MAGIC:
        return None
    position = 2
    try:
        while True:
            lead, marker, length = _SEGMENT.unpack_from(data, position)
            if lead != 0xFF or marker not in _SEGMENT_MARKERS:  # The decoder might find another size than we do.
                return None
            if marker in _FRAME_MARKERS:
                bits, height, width, channels = _FRAME.unpack_from(data, position + 4)
                return (height, width) if bits == 8 and channels in (1, 3) and height and width else None
            if marker == _APP1 and _may_rotate(bytes(data[position + 4 : position + 2 + length])):
                return None
            position += 2 + length
    except struct.error:
        return None


def _may_rotate(segment: bytes) -> bool:
    if not segment.startswith(b"Exif\0\0"):
        return b"tiff:Orientation" in segment
    order = "<" if segment[6:8] == b"II" else ">"
    directory = 6 + struct.unpack_from(f"{order}I", segment, 10)[0]
    for index in range(struct.unpack_from(f"{order}H", segment, directory)[0]):
        tag, _, _, value = struct.unpack_from(f"{order}HHIH", segment, directory + 2 + 12 * index)
        if tag == _ORIENTATION:
            return bool(value != 1)
    return False
