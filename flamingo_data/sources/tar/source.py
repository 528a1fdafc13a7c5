"""Tars as shards. Sizes and offsets count bytes."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any

from flamingo_data.sources.records import Record
from flamingo_data.sources.source import FileSource, unpacked
from flamingo_data.sources.tar.grouping import group_members
from flamingo_data.sources.tar.members import BLOCK, read_members
from flamingo_data.sources.tar.ranges import TarRanges
from flamingo_data.stores.local import LocalFile
from flamingo_data.stores.locations import scheme_of
from flamingo_data.stores.streams import ReadContext


class TarSource(FileSource):
    def __init__(self, locations: Sequence[str], storage_options: Mapping[str, Any] | None = None) -> None:
        super().__init__(locations, storage_options)
        self._ranges = TarRanges(locations, self._open_bytes)

    def is_local(self, shard: int) -> bool:
        return scheme_of(self.locations[shard]) == "file" and not self.locations[shard].endswith(("gz", "zst"))

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        with self._open_stream(shard, reading) as stored:
            source, head = unpacked(stored, stored.read(0, BLOCK), BLOCK)
            origin = source if isinstance(source, LocalFile) else None
            members = read_members(source, head, offset, reading.limits, file_size=origin.size() if origin else 0)
            yield from group_members(members, origin)

    def size(self, shard: int, reading: ReadContext) -> int | None:
        return self._ranges.size(shard, reading)

    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        return self._ranges.scan(shard, start, end, reading)
