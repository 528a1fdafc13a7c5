"""The files that make up one user's cache in a folder.

A ring's layout follows from its size, so it cannot grow. A larger bound adds a ring for the difference instead.
"""

from __future__ import annotations

import os
import re
from bisect import bisect
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from flamingo_data.stores.ring import LEAST_BYTES, Ring

_FILE_NAME = re.compile(r"flamingo-data-(?:user(?P<user>\d+)-from\d+-)?(?P<size>\d+)\.cache")


class RingSet:
    def __init__(self, folder: str, max_bytes: int) -> None:
        Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        for _ in range(2):  # The second listing sees files that a run with another bound made meanwhile.
            self._rings = [Ring(path, size) for path, size in _fitted(Path(folder), max_bytes).items()]
        self._ends = list(accumulate(ring.capacity for ring in self._rings))

    def get(self, key: bytes) -> bytes | None:
        return next((piece for ring in self._rings if (piece := ring.get(key)) is not None), None)

    def put(self, key: bytes, piece: bytes) -> None:
        """Store a piece in the first ring with room.

        When all are full, keys are spread by ring size, so that pieces last equally long in each.
        """
        if self.get(key) is None:
            by_share = self._rings[bisect(self._ends, int.from_bytes(key, "big") % self._ends[-1])]
            next((ring for ring in self._rings if ring.has_room(len(piece))), by_share).put(key, piece)


def _fitted(folder: Path, max_bytes: int) -> dict[Path, int]:
    """The files to use, with their sizes. Those that do not fit are deleted. Ranks that race all choose the same."""
    kept, room = {}, max_bytes
    for size, path in sorted(_own_files(folder), reverse=True):
        if LEAST_BYTES <= size <= room:
            kept[path], room = size, room - size
        else:
            path.unlink(missing_ok=True)
    if room >= LEAST_BYTES:
        kept[folder / f"flamingo-data-user{os.geteuid()}-from{max_bytes - room}-{room}.cache"] = room
    return kept


def _own_files(folder: Path) -> list[tuple[int, Path]]:
    files = []
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if (name := _FILE_NAME.fullmatch(path.name)) and int(name["user"] or path.lstat().st_uid) == os.geteuid():
                files.append((int(name["size"]), path))
    return files
