"""Reads a few records of a data set, and estimates its size from them."""

from __future__ import annotations

import statistics
import zlib
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.sources.source import Source
from flamingo_data.stores.streams import ReadContext

_FIRST_RECORDS, _LATER_RECORDS = 32, 4
_MOST_BYTES_AT_A_PLACE = 4 * MB
# Rows are often sorted by where they came from.
_PLACES_IN_A_FILE = 8
_MOST_SHARDS_COUNTED = 256


class Size(NamedTuple):
    samples: int
    #: Of the shards, as they are stored.
    bytes: int
    is_exact: bool


class _Head(NamedTuple):
    records: list[Record]
    #: Those of the whole shard.
    size: Size


class Glimpse:
    """The first records of the first, the middle and the last shard. Raises the `ShardError` if none can be read."""

    def __init__(self, shards: Source, limits: Limits) -> None:
        self._shards, self._reading = shards, ReadContext(limits)
        self._heads: list[_Head] = []
        self.errors: list[ShardError] = []
        for shard in sorted({0, len(shards) // 2, len(shards) - 1}):
            try:
                self._heads.append(self._head(shard))
            except ShardError as error:
                self.errors.append(error)
        if not self._heads:
            raise self.errors[0]
        self.records = [record for head in self._heads for record in head.records]
        first = self._heads[0].size
        # Finding a row inside a JSON list or a CSV file takes reading all that lies before it.
        is_cheap = first.bytes < _MOST_BYTES_AT_A_PLACE or shards.label(0).lower().endswith((".jsonl", ".ndjson"))
        if isinstance(shards, RowSource) and is_cheap and not first.is_exact:
            self.records += self._inside_the_first_shard()

    def size(self) -> Size:
        sizes, count = [head.size for head in self._heads], len(self._shards)
        samples = round(statistics.fmean(size.samples for size in sizes) * count)
        stored = round(statistics.fmean(size.bytes for size in sizes) * count)
        if len(sizes) == count and all(size.is_exact for size in sizes):
            return Size(samples, stored, True)
        with suppress(ShardError):
            if count <= _MOST_SHARDS_COUNTED and (recorded := self._shards.count_samples(self._reading)):
                return Size(recorded, stored, True)
        return Size(samples, stored, False)

    def _head(self, shard: int) -> _Head:
        records, following = _taken(self._shards.read(shard, 0, self._reading), _FIRST_RECORDS)
        stored = self._shards.stored_bytes(shard, self._reading) or 0
        if not following:
            return _Head(records, Size(len(records), stored, True))
        if length := self._shards.size(shard, self._reading):
            samples = len(records) * length / max(1, following.offset - records[0].offset)
        else:  # It is compressed, so the records are too.
            held = b"".join(it for record in records for it in record.members.values() if isinstance(it, bytes))
            samples = len(records) * stored / len(zlib.compress(held))
        return _Head(records, Size(max(round(samples), len(records) + 1), stored, False))

    def _inside_the_first_shard(self) -> list[Record]:
        records, seen = [], {record.offset for record in self._heads[0].records}
        with suppress(ShardError):
            length = self._shards.size(0, self._reading) or 0
            for place in range(1, _PLACES_IN_A_FILE if length else 0):
                start, end = (length * each // _PLACES_IN_A_FILE for each in (place, place + 1))
                records += _taken(self._shards.scan(0, start, end, self._reading), _LATER_RECORDS)[0]
        return [record for record in records if record.offset not in seen]


def _taken(records: Generator[Record, None, None], most: int) -> tuple[list[Record], Record | None]:
    """The first few, and the one that follows them."""
    taken, room = [], _MOST_BYTES_AT_A_PLACE
    with closing(records):
        for record in islice(records, most):
            taken.append(record)
            if (room := room - record.size) < 0:
                break
        return taken, next(records, None)
