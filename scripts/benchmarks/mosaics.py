"""Large originals, made of a set's own images side by side so that they keep a photograph's detail per pixel."""

from __future__ import annotations

import io
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks.setting import DataSet
from flamingo_data.common.files import atomic_write
from flamingo_data.tools.writing.writer import RawSample, write_tar

_SHARDS, _SAMPLES_PER_SHARD = 4, 100
_TILE = 256


def write_mosaics(source: DataSet, folder: Path) -> DataSet:
    folder.mkdir(parents=True, exist_ok=True)
    pairs = [(Image.open(io.BytesIO(image)), caption) for image, caption in source.pairs(200)]

    def samples(shard: int) -> Iterator[RawSample]:
        rng = random.Random(shard)
        for number in range(_SAMPLES_PER_SHARD):
            long_side = rng.randint(1000, 3000)
            sides = long_side, round(long_side * rng.choice([9 / 16, 2 / 3, 3 / 4, 1]))
            mosaic, out = Image.new("RGB", sides if rng.random() < 0.7 else sides[::-1]), io.BytesIO()
            for corner in itertools.product(range(0, mosaic.width, _TILE), range(0, mosaic.height, _TILE)):
                mosaic.paste(rng.choice(pairs)[0], corner)
            mosaic.save(out, "JPEG", quality=90)
            yield f"{shard}{number:04d}", {"jpg": out.getvalue(), "txt": rng.choice(pairs)[1]}

    paths = [folder / f"{shard:05d}.tar" for shard in range(_SHARDS)]
    for shard, path in enumerate(paths):
        if not path.exists():
            with atomic_write(path) as file:
                write_tar(file, samples(shard))
    return DataSet("large", "image_text", list(map(str, paths)))
