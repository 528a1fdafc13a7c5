"""Pixels of any depth as 8-bit RGB, with what is transparent laid on white."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.errors import BadSample
from flamingo_data.media.notes import note

_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT, _NO_DATA = 258, 262, 339, 42113
_MAX_VALUE, _SIGNED_MAX_VALUE, _ICC_PROFILE = 281, 341, 34675
_WHITE_IS_ZERO = 0
FULL_16_BITS = 65535
# By a TIFF's format and bits. Pillow delivers their bytes as another type.
_LACKING_TYPES: dict[Any, Any] = {((1,), (32,)): np.uint32, ((2,), (8,)): np.int8, ((3,), (16,)): np.float16}
# GIS and netCDF tools mark holes with floats from this size on, and don't always say so.
_FILL_VALUES = np.float32(1e30)
# Instruments keep fewer bits of grey in 16 or 32, and rarely say so.
_USUAL_WHITES = (255, 1023, 4095, 65535)
#: An image whose brightest value is below this share of its range would be nearly black.
TOO_DARK = 1 / 8
# Resampling leaves floats a little outside their range.
_OVERSHOOT = 0.1
_VALUES_AT_ONCE = 1 << 20


def to_rgb(image: Image.Image) -> Image.Image:
    image = to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def tagged_white(image: Image.Image) -> int | None:
    """What a TIFF's tags say that white is, if they do."""
    tags = getattr(image, "tag_v2", {})
    for tag in (_MAX_VALUE, _SIGNED_MAX_VALUE):
        # Some writers put the brightest pixel here. Only a whole number of bits is a statement of depth.
        if stated := next((2**bits - 1 for bits in range(8, 33) if 2**bits - 1 in np.ravel(tags.get(tag, 0))), None):
            return stated
    is_picture = _ICC_PROFILE in tags and tags.get(_BITS) == (16,) and tags.get(_SAMPLE_FORMAT, (1,)) == (1,)
    return 4095 if tags.get(_BITS) == (12,) else FULL_16_BITS if is_picture else None


def to_8_bits(image: Image.Image, white: int | None = None) -> Image.Image:
    """Grey of over 8 bits, or of floats, as plain grey. Any other image stays as it is.

    Without `white`, from the caller or a TIFF's tags, the range is guessed.
    """
    tags = getattr(image, "tag_v2", {})
    stored = _LACKING_TYPES.get((tags.get(_SAMPLE_FORMAT, (1,)), tags.get(_BITS)))
    if not (stored or image.mode.startswith(("I", "F"))):
        return image
    values = np.asarray(image)
    if stored:
        values = values.astype(values.dtype.newbyteorder("="), copy=False).view(stored)
    is_float = values.dtype.kind == "f"
    clear = ~(np.abs(values) < _FILL_VALUES) if is_float else np.zeros(values.shape, bool)
    with suppress(ValueError), np.errstate(over="ignore"):
        clear |= values == float(tags.get(_NO_DATA, image.info.get("transparency", "nan")))
    if clear.all() and is_float:
        raise BadSample("corrupt_image", "none of its pixels is a number")
    white = white or tagged_white(image)
    if white and not 0 <= values.min(where=~clear, initial=0) <= values.max(where=~clear, initial=0) <= white:
        white = None  # The tag is wrong.
    grey = scaled(values, clear, white)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        np.invert(grey, out=grey)
    grey[clear] = 255
    return Image.fromarray(grey)


def from_16_bits(
    values: NDArray[np.uint16], mode: str, transparent: tuple[int, ...] | None, white: int | None
) -> Image.Image:
    """Colour of shape (H, W, channels). `RGBa` is premultiplied. Without `white`, the range is guessed."""
    has_alpha = mode in ("RGBA", "RGBa")
    colours = values[..., :3] if has_alpha else values
    clear = values[..., 3] == 0 if has_alpha else (values == (transparent or -1)).all(axis=2)
    whites = (white, FULL_16_BITS) if white else _USUAL_WHITES
    opaque = next(each for each in whites if each >= values.max())
    pixels = scaled(colours, clear, white and (white if colours.max() <= white else FULL_16_BITS))
    if has_alpha:
        pixels = np.dstack([pixels, scaled(values[..., 3], clear, opaque)])
    else:
        pixels[clear] = 255
    image = Image.frombytes(mode, values.shape[1::-1], pixels.tobytes())
    return image.convert("RGBA") if has_alpha else image


def scaled(values: NDArray[Any], clear: NDArray[np.bool_], white: float | None = None) -> NDArray[np.uint8]:
    """Scale values to uint8, with `white` as 255 or else a guessed range.

    Pixels that are `clear` are left out of the guess.
    """
    black = 0.0
    if not white:
        black, white = _range(values[~clear] if clear.any() else values)
        if not (values.dtype.kind == "u" and white == np.iinfo(values.dtype).max):
            note("range_guessed", (values.shape, values[::8, ::8].tobytes()))
    # Whole numbers are cut into 256 equal runs, which for 16 bits is their high byte.
    factor, half = (255 / (white - black), 0.5) if values.dtype.kind == "f" else (256 / (white - black + 1), 0)
    out = np.empty(values.shape, np.uint8)
    rows = max(1, _VALUES_AT_ONCE // values.shape[1])
    for top in range(0, len(values), rows):
        part = np.nan_to_num(values[top : top + rows], posinf=0, neginf=0).astype(np.float64)
        out[top : top + rows] = ((part - black) * factor + half).clip(0, 255)
    return out


def _range(values: NDArray[Any]) -> tuple[float, float]:
    """The values of black and of white: the narrowest usual range that holds the image, or else its own."""
    if not values.size:
        return 0, 1
    low, high, is_float = float(values.min()), float(values.max()), values.dtype.kind == "f"
    if low < high and low < -_OVERSHOOT * abs(high):
        return low, high
    if not is_float and 255 < high < 65535 * TOO_DARK and not all((values % step).any() for step in (256, 257)):
        return 0, 65535  # It was widened from 8 bits, and is truly dark.
    whites = (1, *_USUAL_WHITES) if is_float else _USUAL_WHITES
    fitting = (white for white in whites if high <= white * (1 + _OVERSHOOT * is_float))
    white = next(fitting, 2.0 ** int(high).bit_length() - 1)
    return 0, high if low < high < white * TOO_DARK else white
