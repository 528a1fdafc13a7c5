"""Pillow's TIFF reader, mended for the deep pixels that it misreads or turns down."""

from __future__ import annotations

from typing import Any

from PIL import TiffImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT, SAMPLESPERPIXEL

from flamingo_data.errors import BadSample

_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_KINDS = {_UNSIGNED: "unsigned integers", _SIGNED: "signed integers", _FLOAT: "floats"}
# Pillow can unpack these greys, but only opens them under another format and depth.
_STAND_INS = {((_FLOAT,), (16,)): ((_UNSIGNED,), (16,)), ((_FLOAT,), (64,)): ((_FLOAT,), (32,))}
# libtiff hands over the machine's byte order, and Pillow would swap these again.
_NATIVE_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF", "F;32F": "F;32NF"}


class Tiff(TiffImagePlugin.TiffImageFile):
    @property
    def has_deep_planes(self) -> bool:
        """Whether its colours have over 8 bits, and are stored one after the other."""
        is_planar = self.tag_v2.get(PLANAR_CONFIGURATION) == 2 and len(self.getbands()) > 1
        return is_planar and self.tag_v2[BITSPERSAMPLE][0] > 8

    def _setup(self) -> None:
        """Pillow calls it for each page, to turn its tags into a mode and tiles."""
        tags = self.tag_v2
        stated = kinds, bits = tags.get(SAMPLEFORMAT, (_UNSIGNED,)), tags.get(BITSPERSAMPLE, (1,))
        tags[SAMPLEFORMAT], tags[BITSPERSAMPLE] = _STAND_INS.get(stated, stated)
        try:
            super()._setup()
        except SyntaxError as error:
            tags[SAMPLEFORMAT], tags[BITSPERSAMPLE] = stated
            raise (self.unsupported() if "pixel mode" in str(error) else error) from None
        tags[SAMPLEFORMAT], tags[BITSPERSAMPLE] = stated
        if self.use_load_libtiff:
            self.tile = [with_raw_mode(tile, _NATIVE_MODES.get(raw_mode(tile), raw_mode(tile))) for tile in self.tile]
        elif self.has_deep_planes:
            if self.mode == "CMYK" or not {"R", "G", "B", "A"}.issuperset(map(raw_mode, self.tile)):
                raise self.unsupported()
            depth = ";16L" if tags.prefix == b"II" else ";16B"
            self.tile = [with_raw_mode(tile, raw_mode(tile) + depth) for tile in self.tile]
        if (kinds, bits) == ((_FLOAT,), (64,)):
            self.tile = [with_raw_mode(tile, raw_mode(tile).replace("32", "64"), widen=2) for tile in self.tile]

    def unsupported(self) -> BadSample:
        tags = self.tag_v2
        kind = _KINDS.get(tags[SAMPLEFORMAT][0], "complex or untyped numbers")
        planes = " in separate planes" if tags.get(PLANAR_CONFIGURATION) == 2 else ""
        what = f"{tags.get(SAMPLESPERPIXEL, 1)}-channel TIFF of {tags[BITSPERSAMPLE][0]}-bit {kind}{planes}"
        return BadSample("unsupported_pixels", f"Pillow cannot read this {what}; save it as an 8- or 16-bit PNG")


def raw_mode(tile: Any) -> str:
    """Pillow's name for how a part of any image file stores its pixels."""
    _, _, _, arguments = tile
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def with_raw_mode(tile: Any, mode: str, widen: int = 1) -> Any:
    codec, box, offset, arguments = tile
    if isinstance(arguments, tuple):
        _, *rest = arguments
        if widen > 1 and codec == "raw":
            row_bytes, *others = rest
            rest = [row_bytes * widen, *others]
        arguments = (mode, *rest)
    else:
        arguments = mode
    # A tile is a plain tuple before Pillow 11.
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (codec, box, offset, arguments)
