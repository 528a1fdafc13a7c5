"""Random boxes with torchvision's distributions, as pure functions of a source of draws in [0, 1)."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count
from typing import Callable

from flamingo_data.media.pixels import Crop

Draw = Callable[[], float]

_TRIES = 10
_WORDS = struct.Struct("<16I")


def draws(seed: int) -> Iterator[float]:
    """An endless sequence of numbers in [0, 1) that depends only on `seed`."""
    for block in count():
        for bits in _WORDS.unpack(blake2b(b"%d/%d" % (seed, block)).digest()):
            yield bits / 2**32


def anywhere(size: tuple[int, int], within: tuple[int, int], draw: Draw) -> Crop:
    """A random box of `size` inside an image of size `within`, as `RandomCrop` draws it."""
    (height, width), (image_height, image_width) = size, within
    if height > image_height or width > image_width:
        raise ValueError(f"a crop of {size} is larger than the image, {within}; put a Resize before RandomCrop")
    return Crop(int(draw() * (image_height - height + 1)), int(draw() * (image_width - width + 1)), height, width)


@dataclass(frozen=True)
class RandomArea:
    """`RandomResizedCrop`'s box."""

    #: The least and greatest share of the image's area.
    scale: tuple[float, float]
    #: The least and greatest width over height.
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def box(self, height: int, width: int, draw: Draw) -> Crop:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for _ in range(_TRIES):
            area = height * width * (least + (most - least) * draw())
            ratio = narrowest * (widest / narrowest) ** draw()
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return anywhere((rows, columns), (height, width), draw)
        rows = max(1, min(height, round(width / min(self.ratio))))
        columns = max(1, min(width, round(height * max(self.ratio))))
        return Crop((height - rows) // 2, (width - columns) // 2, rows, columns)


@dataclass(frozen=True)
class RandomPlace:
    """`RandomCrop`'s box, when no resize comes before it."""

    size: tuple[int, int]

    def box(self, height: int, width: int, draw: Draw) -> Crop:
        return anywhere(self.size, (height, width), draw)
