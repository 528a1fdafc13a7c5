"""What shards of JSON and of CSV share. Sizes and offsets count bytes of unpacked UTF-8."""

from __future__ import annotations

import threading
from abc import abstractmethod
from array import array
from bisect import bisect_left
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.records import RecordMaker
from flamingo_data.sources.rows.row_starts import Dialect, RowScanner, read_starts
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.sources.rows.text_files import LEAST_READ_BYTES, as_utf8, pieces_of
from flamingo_data.stores.per_process import PerProcess
from flamingo_data.stores.streams import ByteSource, ReadContext, changed_error

D = TypeVar("D", bound=Dialect)

_locks = PerProcess[Any]()


class _OwnedRows(NamedTuple):
    """The rows that start in a range."""

    start: int
    #: None if they are the file's last, which are read on from, to meet whatever fault follows.
    rows: int | None


class TextSource(RowSource, Generic[D]):
    #: What messages call the format, and how much of a file shows its dialect.
    _kind: ClassVar[str]
    _head_bytes: ClassVar[int]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sizes: dict[int, int | None] = {}
        self._dialects: dict[int, D] = {}
        self._starts: dict[int, array[int] | Path] = {}

    @abstractmethod
    def _dialect(self, shard: int, head: bytes, limits: Limits) -> D: ...

    @abstractmethod
    def _records(self, rows: Iterator[Any], maker: RecordMaker) -> Iterator[Record]: ...

    def size(self, shard: int, reading: ReadContext) -> int | None:
        if shard not in self._sizes:
            with self._open_ranges(shard, reading) as source:
                if (size := source.size()) is not None:
                    text, head = as_utf8(source, self._head_bytes, self._kind)
                    size, self._dialects[shard] = text.size(), self._dialect(shard, head, reading.limits)
                self._sizes[shard] = size
        return self._sizes[shard]

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        with self._open_stream(shard, reading) as source:
            text, head = as_utf8(source, self._head_bytes, self._kind)
            dialect, is_empty = self._dialect(shard, head, reading.limits), not offset
            offset = offset or dialect.start
            rows = dialect.rows(pieces_of(text, offset, offset + LEAST_READ_BYTES, head), offset, reading.limits)
            for record in self._records(rows, self._maker(shard, reading)):
                is_empty = False
                yield record
            if is_empty:
                raise ShardError("empty", "it holds no records")

    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        """A range owns the records that start in it."""
        size = self.size(shard, reading)
        with self._open_ranges(shard, reading) as source:
            if size is None:
                raise ConfigError("it can only be read from its start. Set shuffle: shards.")
            if source.size() != size:
                raise changed_error(self.locations[shard])
            yield from self._records(
                self._rows_in(shard, source, start, end, reading.limits), self._maker(shard, reading)
            )

    def indexed_count(self, shard: int, start: int, end: int, reading: ReadContext) -> int | None:
        with self._open_ranges(shard, reading) as source:
            return self._owned(shard, source, start, end, reading.limits).rows

    def _rows_in(self, shard: int, source: ByteSource, start: int, end: int, limits: Limits) -> Iterator[Any]:
        first, count = self._owned(shard, source, start, end, limits)
        return islice(self._dialects[shard].rows(pieces_of(source, first, end), first, limits), count)

    def _owned(self, shard: int, source: ByteSource, start: int, end: int, limits: Limits) -> _OwnedRows:
        dialect = self._dialects[shard]
        if shard not in self._starts:
            with _locks.get(None, threading.Lock):
                if shard not in self._starts:
                    scanner = RowScanner(
                        self.locations[shard], self.storage_options, self._facts[shard], dialect, limits
                    )
                    self._starts[shard] = scanner.starts(source, self._sizes[shard] or 0)
        starts = read_starts(self._starts[shard]) or [dialect.start]
        if (first := bisect_left(starts, start)) == (stop := bisect_left(starts, end)):
            return _OwnedRows(start, 0)
        return _OwnedRows(starts[first], stop - first if stop < len(starts) else None)
