"""Finds a key among many millions, in a file of sorted entries: a key's 128-bit hash, and perhaps a 64-bit value."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from flamingo_data.sources.indexes.folder import map_file

_HALVES = struct.Struct("=QQ").unpack
# Entries are sorted in this many parts, by their first bits, so that making a table takes little memory.
_PART_BITS = 6
# Entries on either side of a corrected guess, which is off by about ten among 100 million.
_REACH = 64


class HashTable:
    """`width` is the 64-bit words in an entry: 3 with a value, and 2 without."""

    def __init__(self, path: Path, width: int) -> None:
        self._path, self._width = path, width

    def place_of(self, key: bytes) -> int | None:
        """The number of the key's first entry."""
        high, low = _HALVES(xxh3_128_digest(key))
        words, highs = self._entries
        if not (count := len(highs)):
            return None
        # Hashes are spread evenly, so each one read tells how far off a guess is: about two pages to touch.
        guess = high * count >> 64
        for _ in range(2):
            guess = min(max(0, guess + ((high - highs[guess]) * count >> 64)), count - 1)
        first, last = max(0, guess - _REACH), min(count, guess + _REACH)
        if (place := bisect_left(highs, high, first, last)) in (first, last):
            place = bisect_left(highs, high)
        while place < count and highs[place] == high:
            if words[place * self._width + 1] == low:
                return place
            place += 1
        return None

    def value_at(self, place: int) -> int:
        words, _ = self._entries
        return words[place * self._width + 2]

    def values(self, key: bytes) -> Iterator[int]:
        """Those of all the key's entries, in rising order."""
        if (first := self.place_of(key)) is None:
            return
        words, _ = self._entries
        start = first * self._width
        for at in range(start, len(words), self._width):
            if words[at] != words[start] or words[at + 1] != words[start + 1]:
                return
            yield words[at + 2]

    @cached_property
    def _entries(self) -> tuple[memoryview, memoryview]:
        words = memoryview(map_file(self._path)).cast("Q")
        return words, words[:: self._width]


class EntrySorter:
    """Sorts more entries than fit in memory, through files in `scratch`."""

    def __init__(self, scratch: Path, width: int) -> None:
        self._width, self._paths = width, [scratch / f"part{number}" for number in range(1 << _PART_BITS)]
        self._files = [path.open("wb") for path in self._paths]

    def add(self, entries: Any) -> None:
        numbers = (entries[:, 0] >> np.uint64(64 - _PART_BITS)).astype(np.uint8)
        ends = np.bincount(numbers, minlength=1 << _PART_BITS).cumsum()
        for file, part in zip(self._files, np.split(entries.take(numbers.argsort(kind="stable"), axis=0), ends[:-1])):
            file.write(part.data)

    def close(self) -> None:
        for file in self._files:
            file.close()

    def sorted_parts(self) -> Iterator[Any]:
        """All entries, a part at a time. Close it first."""
        for path in self._paths:
            entries = np.fromfile(path, np.uint64).reshape(-1, self._width)
            path.unlink()
            entries = entries.take(entries[:, 0].argsort(), axis=0)
            if (ties := entries[1:, 0] == entries[:-1, 0]).any():
                tied = np.flatnonzero(np.append(ties, False) | np.append(False, ties))
                entries[tied] = entries[tied[np.lexsort(entries[tied].T[::-1])]]
            yield entries


def hashes(keys: Iterable[bytes]) -> Any:
    """An entry for each key, without a value."""
    return np.frombuffer(b"".join(map(xxh3_128_digest, keys)), np.uint64).reshape(-1, 2)
