"""Finds a key among many millions, in files that every process of a machine maps and none copies.

An index is a folder. `entries` holds each key's 128-bit hash, sorted, and for a table also the offset of its line in
`rows`. `summary` says what they were made from.
"""

from __future__ import annotations

import mmap
import os
import re
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from xxhash import xxh3_128, xxh3_128_digest

from flamingo_data.common.media_types import kind_of_suffix
from flamingo_data.curation.key_shapes import by_shape
from flamingo_data.curation.side_files import KeyBatch
from flamingo_data.errors import StoreError

_HALVES = struct.Struct("=QQ").unpack
# Entries are sorted in this many parts, by their first bits, so that making an index takes little memory.
_PART_BITS = 6
# Entries on either side of a corrected guess, which is off by about ten among 100 million.
_REACH = 64
_ENDING = re.compile(rb"\.[A-Za-z]\w{1,4}$", re.MULTILINE)
_MOST_SHOWN = 300
_MOST_SHAPES_OF_A_FILE = 64


class RepeatedKeyError(Exception):
    """Holds the hash of a key that has two different rows."""


class Index:
    """The index in `folder`, which `write_index` has made."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        summary = orjson.loads((folder / "summary").read_bytes())
        #: It depends on the keys and rows alone, whatever their order and their file's name.
        self.digest: str = summary["digest"]
        #: One of the keys.
        self.example: str = summary["example"]
        #: For each file that has keys, some of different shapes.
        self.examples: dict[str, list[str]] = dict(summary["examples"])
        #: Such as `.jpg`, if some keys are files' names.
        self.endings: list[bytes] = [ending.encode() for ending in summary["endings"]]
        self.are_numbers: bool = summary["are_numbers"]
        self._width: int = summary["width"]

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._folder,)

    def find(self, key: bytes) -> bytes | None:
        """The key's row, which is empty in a list, or None."""
        row = self._find(key)
        if row is None and self.are_numbers and key.startswith(b"0") and key.isdigit():
            return self._find(key.lstrip(b"0") or b"0")
        return row

    def _find(self, key: bytes) -> bytes | None:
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
                if self._width == 2:
                    return b""
                start = words[place * self._width + 2]
                return bytes(self._rows[start : self._rows.find(b"\n", start)])
            place += 1
        return None

    @cached_property
    def _entries(self) -> tuple[memoryview, memoryview]:
        words = memoryview(self._map("entries")).cast("Q")
        return words, words[:: self._width]

    @cached_property
    def _rows(self) -> mmap.mmap | bytes:
        return self._map("rows")

    def _map(self, name: str) -> mmap.mmap | bytes:
        try:
            with open(self._folder / name, "rb") as file:
                if not file.seek(0, 2):
                    return b""
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise StoreError(f"Cannot read the index {self._folder}: {error.strerror}. Start the run again.") from None
        mapped.madvise(mmap.MADV_RANDOM)
        return mapped


def write_index(folder: Path, batches: Iterable[KeyBatch], is_table: bool) -> None:
    width, parts = 2 + is_table, [folder / f"part{number}" for number in range(1 << _PART_BITS)]
    example, are_numbers, rows_digest = b"", False, 0
    shapes: dict[str, dict[bytes, bytes]] = {}
    endings: set[str] = set()
    with ExitStack() as stack:
        rows, *files = (stack.enter_context(open(path, "wb")) for path in (folder / "rows", *parts))
        for batch in batches:
            if not batch.keys:
                continue
            example, are_numbers = batch.keys[-1], are_numbers or batch.are_numbers
            if len(own := shapes.setdefault(batch.label, {})) < _MOST_SHAPES_OF_A_FILE:
                found = list(by_shape(batch.keys).items())
                own.update(found[:: -(-len(found) // _MOST_SHAPES_OF_A_FILE)])
            if not is_table:
                endings.update(_file_endings(batch.keys))
            entries = _hashes(batch.keys)
            if is_table:
                rows_digest += int(_hashes(map(bytes.__add__, batch.keys, batch.rows)).sum())
                lengths = np.fromiter(map(len, batch.rows), np.uint64)
                entries = np.column_stack([entries, lengths.cumsum() - lengths + np.uint64(rows.tell())])
                rows.write(b"".join(batch.rows))
            for file, part in zip(files, _split(entries)):
                file.write(part)

    digest = xxh3_128(b"%d/%d" % (rows_digest % 2**64, are_numbers))
    with open(folder / "entries", "wb") as file:
        for path in parts:
            entries = _sorted(np.fromfile(path, np.uint64).reshape(-1, width), folder / "rows")
            digest.update(entries[:, :2].tobytes())
            file.write(entries)
            path.unlink()
    examples = [(_shown(os.fsencode(label)), list(map(_shown, own.values()))) for label, own in shapes.items()]
    summary: dict[str, Any] = {"digest": digest.hexdigest()[:16], "example": _shown(example), "examples": examples}
    summary["endings"] = sorted(endings)
    (folder / "summary").write_bytes(orjson.dumps({**summary, "are_numbers": are_numbers, "width": width}))


def _file_endings(keys: list[bytes]) -> Iterator[str]:
    found = map(bytes.decode, set(_ENDING.findall(b"\n".join(keys))))
    return (ending for ending in found if kind_of_suffix(ending) or ending in (".txt", ".json"))


def _shown(text: bytes) -> str:
    return text.decode(errors="replace")[:_MOST_SHOWN]


def _hashes(keys: Iterable[bytes]) -> Any:
    return np.frombuffer(b"".join(map(xxh3_128_digest, keys)), np.uint64).reshape(-1, 2)


def _split(entries: Any) -> Iterator[Any]:
    numbers = (entries[:, 0] >> np.uint64(64 - _PART_BITS)).astype(np.uint8)
    ends = np.bincount(numbers, minlength=1 << _PART_BITS).cumsum()
    return iter(np.split(entries.take(numbers.argsort(kind="stable"), axis=0), ends[:-1]))


def _sorted(entries: Any, rows_path: Path) -> Any:
    """The entries in the order of their hashes, each key once. Raises `RepeatedKeyError` if its rows differ."""
    entries = entries.take(entries[:, 0].argsort(), axis=0)
    if not (entries[1:, 0] == entries[:-1, 0]).any():
        return entries
    entries = entries.take(np.lexsort((entries[:, 1], entries[:, 0])), axis=0)
    repeats = np.flatnonzero((entries[1:, :2] == entries[:-1, :2]).all(axis=1))
    if entries.shape[1] > 2:
        with open(rows_path, "rb") as rows:
            for place in repeats:
                if len({_line_at(rows, start) for start in entries[place : place + 2, 2].tolist()}) > 1:
                    raise RepeatedKeyError(entries[place, :2].tobytes())
    return np.delete(entries, repeats, axis=0)


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()


def key_with_hash(hashed: bytes, batches: Iterable[KeyBatch]) -> str:
    return next(key for batch in batches for key in batch.keys if xxh3_128_digest(key) == hashed).decode(
        errors="replace"
    )
