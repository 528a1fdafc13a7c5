"""Shards of any size that take no room: their images are holes in sparse files."""

from __future__ import annotations

import random
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flamingo_data import Sample, Task


class Keys(Task):
    """Gives a sample's shard and its place there, and reads nothing."""

    samples_per_job = 64

    def prepare(self, sample: Sample) -> tuple[int, int]:
        shard, _, place = sample.key.partition("_")
        return int(shard), int(place)

    def collate(self, examples: list[Any]) -> Any:
        return examples


def write_set(folder: Path, counts: Sequence[int], sample_bytes: int) -> list[str]:
    """Each sample is an image of about `sample_bytes`, give or take 30%, and a caption."""
    folder.mkdir(parents=True, exist_ok=True)
    paths, draw = [folder / f"{shard:05d}.tar" for shard in range(len(counts))], random.Random(0)
    for shard, path in enumerate(paths if not paths[-1].exists() else ()):
        with open(path, "wb") as file:
            for place in range(counts[shard]):
                for suffix, size in ("jpg", int(sample_bytes * draw.lognormvariate(-0.045, 0.3))), ("txt", 60):
                    member = tarfile.TarInfo(f"{shard}_{place}.{suffix}")
                    member.size = size
                    file.write(member.tobuf(tarfile.USTAR_FORMAT))
                    file.seek(size + -size % tarfile.BLOCKSIZE, 1)
            file.write(bytes(2 * tarfile.BLOCKSIZE))
    return list(map(str, paths))
