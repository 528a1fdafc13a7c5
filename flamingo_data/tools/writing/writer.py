"""Writes samples as a tar whose bytes depend on nothing but the samples.

webdataset's writer is not used, because importing that package loads torch.
"""

from __future__ import annotations

import tarfile
from collections.abc import Iterable, Mapping
from typing import BinaryIO

from flamingo_data.sources.tar.members import BLOCK

#: A key, and each member's bytes by suffix.
RawSample = tuple[str, Mapping[str, bytes]]


def write_tar(file: BinaryIO, samples: Iterable[RawSample]) -> int:
    count, previous_key = 0, None
    for key, members in samples:
        name = key.rpartition("/")[2]
        if not name or "." in name or key == previous_key or not members:
            raise ValueError(f"Sample {key!r} would not read back: it needs members, and a key of its own with no dot.")
        for suffix, data in members.items():
            header = tarfile.TarInfo(f"{key}.{suffix}")  # Its time and owner are zero.
            header.size = len(data)
            file.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
            file.write(data)
            file.write(bytes(-len(data) % BLOCK))
        count, previous_key = count + 1, key
    file.write(bytes(2 * BLOCK))
    return count
