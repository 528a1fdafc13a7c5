"""What shards of Parquet and of Arrow share. Sizes and offsets count rows."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Protocol

from flamingo_data.common import checks
from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.arrow_values import arrow_errors
from flamingo_data.sources.rows.records import ByteColumns
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.stores.streams import ByteSource, ReadContext, changed_error

#: What all of a source's shards together may keep of their data.
KEPT_BYTES = 32 * MB
# Row groups are divided only to give a source about so many ranges.
_LEAST_RANGES = 256
_MOST_FOOTERS_COUNTED = 4096
_FOOTER_READERS = 16
_tables_lock = threading.Lock()


class ColumnarShard(Protocol):
    """One file, of which the layout is known."""

    @property
    def starts(self) -> Sequence[int]:
        """The first row of each group, and then the number of all."""

    @property
    def bytes(self) -> int: ...

    @property
    def byte_columns(self) -> ByteColumns: ...

    def cut(self, row: int) -> int:
        """Where the ranges on either side of `row` meet."""

    def grain(self, ranges: int) -> int:
        """The fewest rows that are worth a range, if it should have so many `ranges`."""

    def rows(self, source: ByteSource, start: int, end: int, limits: Limits) -> Iterator[tuple[dict[str, Any], int]]:
        """Each with its size."""


class ColumnarSource(RowSource):
    counts_from_footers = True
    #: What messages call the format, and of how many files the layout is kept.
    _kind: ClassVar[str]
    _most_kept_tables: ClassVar[float]

    def __init__(self, *arguments: Any) -> None:
        checks.import_extra("pyarrow.parquet", "parquet", f"Reading {self._kind}")
        super().__init__(*arguments)
        self._tables: dict[int, ColumnarShard] = {}
        #: Of each shard that was opened.
        self._file_bytes: dict[int, int] = {}
        self._row_counts: dict[int, int] = {}

    @abstractmethod
    def _read_table(self, source: ByteSource, size: int) -> ColumnarShard: ...

    def size(self, shard: int, reading: ReadContext) -> int:
        if shard not in self._row_counts:
            with self._open(shard, reading):
                pass
        return self._row_counts[shard]

    def length_of(self, record: Record) -> int:
        return 1

    def grain(self, shard: int, reading: ReadContext) -> int:
        with self._open(shard, reading) as (_, table):
            is_tiny = table.bytes * len(self) <= KEPT_BYTES
            return table.grain(table.starts[-1] if is_tiny else -(-_LEAST_RANGES // len(self)))

    def mean_bytes(self, shard: int, reading: ReadContext) -> float:
        with self._open(shard, reading) as (_, table):
            return float(table.bytes / table.starts[-1])

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        with self._open(shard, reading) as (source, table):
            yield from self._records(shard, source, table, offset, table.starts[-1], reading)

    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        with self._open(shard, reading) as (source, table):
            yield from self._records(shard, source, table, table.cut(start), table.cut(end), reading)

    def count(self, shard: int, start: int, end: int, reading: ReadContext) -> int:
        with self._open(shard, reading) as (_, table):
            return table.cut(end) - table.cut(start)

    def count_samples(self, reading: ReadContext) -> int | None:
        def rows(shard: int) -> int:
            with suppress(ShardError):  # Reading reports it.
                return self.size(shard, reading)
            return 0

        if (recorded := super().count_samples(reading)) is not None or len(self) > _MOST_FOOTERS_COUNTED:
            return recorded
        with ThreadPoolExecutor(_FOOTER_READERS) as pool:
            return sum(pool.map(rows, range(len(self))))

    def _records(
        self, shard: int, source: ByteSource, table: ColumnarShard, start: int, end: int, reading: ReadContext
    ) -> Iterator[Record]:
        maker = self._maker(shard, reading, table.byte_columns)
        for offset, (row, size) in enumerate(table.rows(source, start, end, reading.limits), start):
            yield maker.record(row, offset, size)

    @contextmanager
    def _open(self, shard: int, reading: ReadContext) -> Iterator[tuple[ByteSource, ColumnarShard]]:
        with self._open_ranges(shard, reading) as source, arrow_errors(self._kind):
            yield source, self._table(shard, source)

    def _table(self, shard: int, source: ByteSource) -> ColumnarShard:
        size = source.size()
        if size is None:
            raise ConfigError(
                f"{self._kind} is read in ranges, which a pipe or this server cannot give. Name the file or its store."
            )
        if not size:
            raise ShardError("empty", "it has zero bytes; write or copy it again")
        if self._file_bytes.get(shard, size) != size:
            raise changed_error(self.locations[shard])
        table = self._tables.get(shard) or self._read_table(source, size)
        with _tables_lock:
            self._tables.pop(shard, None)
            self._tables[shard], self._file_bytes[shard], self._row_counts[shard] = table, size, table.starts[-1]
            if len(self._tables) > self._most_kept_tables:
                del self._tables[next(iter(self._tables))]
        return table
