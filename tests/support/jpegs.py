"""Generated JPEGs, sound and damaged, each with a view to take of it."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from flamingo_data.media.pixels import FILTERS, Crop, View
from tests.support.shards import encode


class Case(NamedTuple):
    data: bytes
    size: tuple[int, int]
    view: View


def _part(size, rng):
    if rng.random() < 0.4:
        return Crop(0, 0, *size)
    top, left = (int(rng.integers(side)) for side in size)
    return Crop(top, left, int(rng.integers(size[0] - top)) + 1, int(rng.integers(size[1] - left)) + 1)


def sound_case(rng):
    """Baseline, with any subsampling, quality, code tables and restart interval. Half are not resized."""
    height, width = int(rng.integers(1, 100)), int(rng.integers(8, 100))
    grain = int(rng.choice([1, 2, 8, 40]))
    values = rng.integers(0, 256, (height // grain + 1, width // grain + 1, 3), np.uint8)
    image = Image.fromarray((values >> 7) * 255 if rng.random() < 0.3 else values).resize((width, height))
    data = encode(
        image.convert("L") if rng.random() < 0.15 else image,
        quality=int(rng.choice([30, 75, 95, 100])),
        subsampling=int(rng.integers(3)),
        optimize=bool(rng.integers(2)),
        restart_marker_blocks=int(rng.choice([0, 0, 1, 5])),
    )
    box = _part((height, width), rng)
    size = box[2:] if rng.random() < 0.5 else tuple(rng.integers(1, 100, 2).tolist())
    return Case(data, (height, width), View(box, size, _part(size, rng), FILTERS[rng.integers(3)], rng.random() < 0.5))


def damaged_case(rng):
    case = sound_case(rng)
    data = bytearray(case.data)
    for _ in range(rng.integers(1, 3)):
        at = int(rng.integers(min(len(data), rng.choice([200, 650, len(data), len(data)]))))
        kind = rng.integers(8)
        if kind == 0:
            del data[at + 1 :]
        elif kind == 1:
            data[at + 1 : at + int(rng.integers(9))] = rng.bytes(rng.integers(9))
        elif kind == 2:
            data[at : at + 2] = 0xFF, rng.choice([0, 0xFF, 0xC0, 0xC4, 0xD0, 0xD9, 0xDA, 0xDD, 0xEE])
        elif kind == 3:
            data[at] = rng.integers(256)
        else:
            data[at] ^= 1 << int(rng.integers(8))
    return case._replace(data=bytes(data))


def cases(make, count, seed=0):
    rng = np.random.default_rng(seed)
    return [make(rng) for _ in range(count)]
