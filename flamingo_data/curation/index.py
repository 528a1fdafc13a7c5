"""The index of a key list or a table, in files that every process of a machine maps and none copies.

An index is a folder. `entries` holds each key's 128-bit hash, sorted, and for a table also the offset of its line in
`rows`. `summary` says what they were made from.
"""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from xxhash import xxh3_128, xxh3_128_digest

from flamingo_data.common.media_types import kind_of_suffix
from flamingo_data.curation.key_shapes import by_shape
from flamingo_data.curation.side_files import KeyBatch
from flamingo_data.sources.indexes.folder import SUMMARY, map_file
from flamingo_data.sources.indexes.table import EntrySorter, HashTable, hashes

_ENDING = re.compile(rb"\.[A-Za-z]\w{1,4}$", re.MULTILINE)
_MOST_SHOWN = 300
_MOST_SHAPES_OF_A_FILE = 64


class RepeatedKeyError(Exception):
    """Holds the hash of a key that has two different rows."""


class Index:
    """The index in `folder`, which `write_index` has made."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        summary = orjson.loads((folder / SUMMARY).read_bytes())
        #: It depends on the keys and rows alone, whatever their order and their file's name.
        self.digest: str = summary["digest"]
        #: One of the keys.
        self.example: str = summary["example"]
        #: For each file that has keys, some of different shapes.
        self.examples: dict[str, list[str]] = dict(summary["examples"])
        #: Such as `.jpg`, if some keys are files' names.
        self.endings: list[bytes] = [ending.encode() for ending in summary["endings"]]
        self.are_numbers: bool = summary["are_numbers"]
        self._table, self._has_rows = HashTable(folder / "entries", summary["width"]), summary["width"] > 2

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._folder,)

    def find(self, key: bytes) -> bytes | None:
        """The key's row, which is empty in a list, or None."""
        row = self._find(key)
        if row is None and self.are_numbers and key.startswith(b"0") and key.isdigit():
            return self._find(key.lstrip(b"0") or b"0")
        return row

    def _find(self, key: bytes) -> bytes | None:
        if (place := self._table.place_of(key)) is None:
            return None
        if not self._has_rows:
            return b""
        start = self._table.value_at(place)
        return bytes(self._rows[start : self._rows.find(b"\n", start)])

    @cached_property
    def _rows(self) -> mmap.mmap | bytes:
        return map_file(self._folder / "rows")


def write_index(folder: Path, batches: Iterable[KeyBatch], is_table: bool) -> None:
    width = 2 + is_table
    example, are_numbers, rows_digest = b"", False, 0
    shapes: dict[str, dict[bytes, bytes]] = {}
    endings: set[str] = set()
    with open(folder / "rows", "wb") as rows, closing(EntrySorter(folder, width)) as sorter:
        for batch in batches:
            if not batch.keys:
                continue
            example, are_numbers = batch.keys[-1], are_numbers or batch.are_numbers
            if len(own := shapes.setdefault(batch.label, {})) < _MOST_SHAPES_OF_A_FILE:
                found = list(by_shape(batch.keys).items())
                own.update(found[:: -(-len(found) // _MOST_SHAPES_OF_A_FILE)])
            if not is_table:
                endings.update(_file_endings(batch.keys))
            entries = hashes(batch.keys)
            if is_table:
                rows_digest += int(hashes(map(bytes.__add__, batch.keys, batch.rows)).sum())
                lengths = np.fromiter(map(len, batch.rows), np.uint64)
                entries = np.column_stack([entries, lengths.cumsum() - lengths + np.uint64(rows.tell())])
                rows.write(b"".join(batch.rows))
            sorter.add(entries)

    digest = xxh3_128(b"%d/%d" % (rows_digest % 2**64, are_numbers))
    with open(folder / "entries", "wb") as file:
        for part in sorter.sorted_parts():
            entries = _each_once(part, folder / "rows")
            digest.update(entries[:, :2].tobytes())
            file.write(entries)
    examples = [(_shown(os.fsencode(label)), list(map(_shown, own.values()))) for label, own in shapes.items()]
    summary: dict[str, Any] = {"digest": digest.hexdigest()[:16], "example": _shown(example), "examples": examples}
    summary["endings"] = sorted(endings)
    (folder / SUMMARY).write_bytes(orjson.dumps({**summary, "are_numbers": are_numbers, "width": width}))


def _file_endings(keys: list[bytes]) -> Iterator[str]:
    found = map(bytes.decode, set(_ENDING.findall(b"\n".join(keys))))
    return (ending for ending in found if kind_of_suffix(ending) or ending in (".txt", ".json"))


def _shown(text: bytes) -> str:
    return text.decode(errors="replace")[:_MOST_SHOWN]


def _each_once(entries: Any, rows_path: Path) -> Any:
    """Sorted entries, with one for each key. Raises `RepeatedKeyError` if its rows differ."""
    if not (entries[1:, 0] == entries[:-1, 0]).any():
        return entries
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
