"""One page of an image file, through Pillow. Its size is known before any pixel is decoded."""

from __future__ import annotations

import io
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any, Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.common.media_types import PILLOW_FORMATS
from flamingo_data.errors import BadSample
from flamingo_data.media import png
from flamingo_data.media.depths import FULL_16_BITS, TOO_DARK, from_16_bits, tagged_white, to_8_bits, to_rgb
from flamingo_data.media.notes import note
from flamingo_data.media.orientation import (
    EXIF_MARK,
    ORIENTATION_TAG,
    UPRIGHT,
    orientation_of,
    reverses_rows,
    swaps_sides,
    upright,
)
from flamingo_data.media.tiff import Tiff, raw_mode, with_raw_mode
from flamingo_data.media.tone_mapping import Colours, to_sdr

#: A larger image is converted a strip at a time, in place of several whole copies.
_LARGE_PIXELS = 8_000_000
_STRIP_PIXELS = 1_000_000
#: Beyond nearly all cameras. Such images are shrunk as they are read, and a process holds one at a time.
_GIANT_PIXELS = 64_000_000
# With this many pixels left for each final one, shrinking first moves the result by about one grey level.
_OVERSAMPLING = 8
_WIDTH, _HEIGHT = 256, 257
_DEEP_COLOUR = re.compile(r"(RGB[AXa]?|LA|R);16[BLN]")
_AVIF_CODE_POINTS = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)

_one_giant = threading.Lock()


def _unlock_in_child() -> None:
    global _one_giant
    _one_giant = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


class ImageFile:
    """An image file whose header has been read. Errors are Pillow's own, and `decoding.py` makes them `BadSample`."""

    def __init__(self, data: bytes, page: int = 0) -> None:
        self._png = png.Png(data) if data.startswith(png.MAGIC) else None
        self._data, self._page = self._png.without_metadata() if self._png else data, page
        self._image = image = self._open()
        self.format: str = image.format
        if self._png and image.mode in ("1", "L") and "transparency" in image.info:
            image.info["transparency"] = self._png.transparent_grey()

    @property
    def pages(self) -> int:
        """The number of pages of a TIFF. Any other file has one, also an animation."""
        return int(self._image.n_frames) if self.format == "TIFF" else 1

    def size(self) -> tuple[int, int]:
        """Height and width when upright."""
        image, orientation = self._image, self._orientation()
        width, height = image.size
        if self.format == "TIFF":  # Only some versions of Pillow have turned its size already.
            width, height = image.tag_v2[_WIDTH], image.tag_v2[_HEIGHT]
            with suppress(Exception):
                orientation = image.getexif().get(ORIENTATION_TAG, UPRIGHT)
        return (width, height) if swaps_sides(orientation) else (height, width)

    def pixels(self, needed_side: int = 0) -> NDArray[np.uint8]:
        """Decode to upright RGB.

        Call it only once. A giant image comes smaller if it will be resized to `needed_side`.
        """
        if self._is_animated():
            note("first_frame_only", self._data)
        colours, pixels = self._colours(), self._upright_pixels(needed_side)
        return to_sdr(pixels, colours) if colours.is_hdr else pixels

    def _is_animated(self) -> bool:
        if self._png:
            return self._png.is_animated()
        if self.format == "TIFF":
            return False
        try:
            return bool(getattr(self._open() if self.format == "GIF" else self._image, "is_animated", False))
        except Exception:  # Pillow met a GIF's second frame, and found it damaged.
            return True

    def _colours(self) -> Colours:
        """The image's colour tags. Only PNG and AVIF can say that they are HDR."""
        code_points = self._png.code_points() if self._png else b""
        if self.format == "AVIF":
            header = self._data[: self._data.find(b"mdat")]
            # With a gain map (`tmap`), the HDR tags are those of another picture, which Pillow does not make.
            if b"tmap" not in header and (match := _AVIF_CODE_POINTS.search(header)):
                code_points = b"".join(match.groups())
        if len(code_points) != 2:
            return Colours()
        primaries, transfer = code_points
        return Colours(primaries=primaries, transfer=transfer)

    def _upright_pixels(self, needed_side: int) -> NDArray[np.uint8]:
        orientation, size = self._orientation(), self.size()
        area = math.prod(size)
        if area <= _LARGE_PIXELS:
            return self._whole(orientation)
        scale = _OVERSAMPLING * needed_side / min(size)
        is_giant, streams = area > _GIANT_PIXELS, self._png is not None and self._png.can_stream()
        with _one_giant if is_giant and not streams else nullcontext():
            if is_giant and 0 < scale <= 0.5:
                return _shrunk(self._strips(), size, orientation, scale)
            return _joined(self._strips(), size, orientation)

    def _whole(self, orientation: int) -> NDArray[np.uint8]:
        if not self._png or (samples := self._png.samples(self._image)) is None:
            return np.asarray(upright(to_rgb(self._loaded()), orientation))
        file = self._image
        is_opaque = samples[..., 3].min() == 255 if file.mode == "RGBA" else not file.has_transparency_data
        if file.mode in ("RGB", "RGBA") and is_opaque and orientation == UPRIGHT:
            return samples if file.mode == "RGB" else np.stack([samples[..., channel] for channel in range(3)], axis=2)
        image = png.coloured_as(file, Image.frombytes(file.mode, file.size, samples.data))
        return np.asarray(upright(to_rgb(image), orientation))

    def _open(self) -> Any:
        # `Image.open` would apply Pillow's process-wide pixel limit in place of ours.
        Image.init()
        head = self._data[:16]
        for name in PILLOW_FORMATS:
            factory, accepts = Image.OPEN.get(name, (None, None))
            if factory and accepts and accepts(head) is True:
                image: Any = (Tiff if name == "TIFF" else factory)(io.BytesIO(self._data), "")
                if self._page:
                    if not (name == "TIFF" and 0 < self._page < image.n_frames):
                        raise BadSample("missing_image", f"the file has no page {self._page}, counted from 0")
                    image.seek(self._page)
                return image
        # It may be any file that a row names, so none of its bytes is shown.
        kind = "HTML or XML, as from a failed download" if head.lstrip().startswith(b"<") else "no known kind of image"
        raise BadSample("corrupt_image", f"it is {kind} ({len(self._data):,} bytes)")

    def _orientation(self) -> int:
        """The EXIF orientation to apply after decoding. Pillow turns a TIFF itself."""
        if self._png:
            return self._png.orientation()
        if self.format == "TIFF":
            return UPRIGHT
        if hasattr(self._image, "applist"):
            segments = [content for name, content in self._image.applist if name == "APP1"]
            return orientation_of((each for each in segments if each.startswith(EXIF_MARK[:5])), segments)
        return orientation_of([self._image.info.get("exif") or b""], [self._image.info.get("xmp") or b""])

    def _loaded(self) -> Image.Image:
        """The decoded image, with 8 bits for each channel."""
        image, self._image = self._image, None  # Its pixels are freed as soon as the caller is done with them.
        stored = raw_mode(image.tile[0]) if image.tile else ""
        image.load()
        white = FULL_16_BITS if self._png and self._png.names_colour_space() else None
        if not _DEEP_COLOUR.fullmatch(stored):
            return to_8_bits(image, white)
        if not stored.startswith("LA"):  # Grey may be a measurement, but colour has its format's white.
            white = tagged_white(image) or FULL_16_BITS
        has_fewer_bits = white < FULL_16_BITS if white else _is_faint(image)
        if not (has_fewer_bits or "transparency" in image.info):
            return image
        if isinstance(image, Tiff) and image.has_deep_planes and not stored.startswith("R;"):
            raise image.unsupported()  # libtiff never hands over their low bytes.
        mode = "RGBa" if stored.startswith("RGBa") else image.mode
        return from_16_bits(self._all_16_bits(stored), mode, image.info.get("transparency"), white)

    def _all_16_bits(self, stored: str) -> NDArray[Any]:
        """Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low one."""

        def read(mode_of: Callable[[str], str]) -> NDArray[np.uint16]:
            image = self._open()
            image.tile = [with_raw_mode(tile, mode_of(raw_mode(tile).replace("a", "A"))) for tile in image.tile]
            return np.asarray(image).astype(np.uint16)

        if stored.startswith("LA"):  # It has only one order, but its four bytes pass for RGBA.
            both = read(lambda _: "RGBA")
            return both[..., [0, 0, 0, 2]] << 8 | both[..., [1, 1, 1, 3]]
        return read(str) << 8 | read(lambda mode: mode[:-1] + ("L" if mode[-1] == "B" else "B"))

    def _strips(self) -> Iterator[Image.Image]:
        """Yield the image in RGB strips from the top, before any rotation."""
        if self._png and self._png.can_stream():
            yield from map(to_rgb, self._png.strips(self._image, max(1, _STRIP_PIXELS // self._image.width)))
            return
        image = self._loaded()
        rows = max(1, _STRIP_PIXELS // image.width)
        for top in range(0, image.height, rows):
            yield to_rgb(image.crop((0, top, image.width, min(top + rows, image.height))))


def _joined(strips: Iterable[Image.Image], size: tuple[int, int], orientation: int) -> NDArray[np.uint8]:
    """Join strips into one upright array."""
    out = np.empty((*size, 3), np.uint8)
    height, width = size
    rows, top = width if swaps_sides(orientation) else height, 0
    for strip in strips:
        start = rows - top - strip.height if reverses_rows(orientation) else top
        place = slice(start, start + strip.height)
        out[(slice(None), place) if swaps_sides(orientation) else place] = np.asarray(upright(strip, orientation))
        top += strip.height
    return out


def _shrunk(strips: Iterable[Image.Image], size: tuple[int, int], orientation: int, scale: float) -> NDArray[np.uint8]:
    """Join strips at a reduced scale. Each is shrunk in width, and the whole in height, so that no seam shows."""
    height, width = size[::-1] if swaps_sides(orientation) else size
    narrow, top = Image.new("RGB", (round(width * scale), height)), 0
    for strip in strips:
        narrow.paste(strip.resize((narrow.width, strip.height), Image.Resampling.HAMMING), (0, top))
        top += strip.height
    narrow = narrow.resize((narrow.width, round(height * scale)), Image.Resampling.HAMMING)
    return np.asarray(upright(narrow, orientation))


def _is_faint(image: Any) -> bool:
    """Whether its colours or its opacity use so little of their range that they may have fewer bits."""
    highs = [high for _, high in image.getextrema()]
    if image.mode == "RGBA":
        *colours, alpha = highs
        highs = [min(max(colours), alpha)]
    return bool(max(highs) < 256 * TOO_DARK)
