"""Handles images that are not square: by the processor's own crop, by padding, or by keeping their shape."""

from __future__ import annotations

from typing import Any, Literal, Union

import numpy as np

from flamingo_data.common.checks import Count, Model
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.media.decoding import Bytes, Pixels, decode_image
from flamingo_data.media.pixels import resize
from flamingo_data.media.recipes import CLIP_MEAN
from flamingo_data.media.transform import ImageTransform, Processed

_Mode = Literal["square", "pad", "keep"]
# A long strip is shrunk before it is padded, or a small file could become gigabytes.
_LONGEST_PADDED_SIDE = 4096


class AspectOptions(Model):
    mode: _Mode
    short_side: Count = 224
    long_side: Count = 448


AspectSetting = Union[_Mode, AspectOptions]


class Aspect:
    """`square` is the processor as it is, `pad` squares the image first, and `keep` resizes without a crop."""

    def __init__(self, setting: AspectSetting, transform: ImageTransform, processor: Any) -> None:
        given = AspectOptions(mode=setting) if isinstance(setting, str) else setting
        self.transform, self.mode = transform, given.mode
        self.short_side, self.long_side = given.short_side, given.long_side
        if self.long_side < self.short_side:
            raise ConfigError(f"aspect.long_side must be at least {self.short_side}, not {self.long_side}.")
        if self.mode == "keep" and (not transform.recipe or transform.recipe.is_random):
            raise ConfigError(
                "aspect 'keep' needs an image processor that only resizes, centre-crops and normalises, "
                "such as CLIP's. Use one of that kind, or aspect 'pad'."
            )
        if self.mode == "pad":
            mean = transform.recipe.normalization.mean if transform.recipe else _mean_of(processor)
            self._fill = np.clip([int(255 * channel) for channel in np.broadcast_to(mean, 3)], 0, 255)

    def options(self) -> Any:
        return [self.mode, self.short_side, self.long_side] if self.mode == "keep" else self.mode

    def load(self, data: Bytes, limits: Limits, flip: bool = False, page: int = 0) -> Processed:
        """Decode and transform an image, or raise `BadSample`."""
        if self.mode == "square" and not page:
            return self.transform.load(data, limits, flip)
        image = decode_image(data, limits, self._least_side(), page=page)
        if self.mode != "keep":
            return self.transform.apply(self._padded(image.pixels) if self.mode == "pad" else image.pixels, flip)
        assert self.transform.recipe
        size = self.kept_size(image.height, image.width)
        return resize(image.pixels, size, filter=self.transform.recipe.filter, flip=flip)

    def blank(self) -> Processed:
        """What `load` makes of a black square."""
        square = np.zeros((self.short_side, self.short_side, 3), np.uint8)
        return np.ascontiguousarray(square.transpose(2, 0, 1)) if self.mode == "keep" else self.transform.probe(square)

    def fixed_size(self) -> tuple[int, ...] | None:
        """The height and width of every result, or None if they depend on the image."""
        if self.mode == "keep":
            return None
        probes = [np.zeros((*size, 3), np.uint8) for size in ((240, 320), (500, 250))]
        sizes = {self.transform.probe(self._padded(x) if self.mode == "pad" else x).shape[-2:] for x in probes}
        return sizes.pop() if len(sizes) == 1 else None

    def kept_size(self, height: int, width: int) -> tuple[int, int]:
        """The size that `keep` gives an image."""
        short, long = sorted((height, width))
        new_short = max(1, min(self.short_side, self.long_side * short // long))
        new_long = min(self.long_side, new_short * long // short)
        return (new_short, new_long) if height <= width else (new_long, new_short)

    def _least_side(self) -> int:
        least = self.transform.least_side
        return 2 * self.short_side if least and self.mode == "keep" else least

    def _padded(self, pixels: Pixels) -> Pixels:
        if (side := max(pixels.shape[:2])) > _LONGEST_PADDED_SIDE:
            height, width = (max(1, length * _LONGEST_PADDED_SIDE // side) for length in pixels.shape[:2])
            pixels, side = resize(pixels, (height, width)).transpose(1, 2, 0), _LONGEST_PADDED_SIDE
        height, width = pixels.shape[:2]
        if height == width:
            return pixels
        square = np.empty((side, side, 3), np.uint8)
        square[:] = np.tile(self._fill.astype(np.uint8), (side, 1))  # Whole rows copy far faster than pixels.
        top, left = (side - height) // 2, (side - width) // 2
        square[top : top + height, left : left + width] = pixels
        return square


def _mean_of(processor: Any) -> Any:
    processor = getattr(processor, "image_processor", processor)
    means = [getattr(processor, "image_mean", None)]
    means += [getattr(step, "mean", None) for step in getattr(processor, "transforms", ())]
    return next((mean for mean in means if mean is not None), CLIP_MEAN)
