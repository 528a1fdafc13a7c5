"""Parquet files as shards. Sizes and offsets count rows."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from flamingo_data.common import checks
from flamingo_data.common.limits import MB
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.parquet.reader import parquet_errors
from flamingo_data.sources.rows.parquet.table import ParquetShard
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.stores.streams import ByteSource, ReadContext, changed_error

# Row groups are divided only to give a source about so many ranges.
_LEAST_RANGES = 256
_KEPT_BYTES = 32 * MB
_KEPT_FOOTERS = 128
_MOST_FOOTERS_COUNTED = 4096
_FOOTER_READERS = 16
_tables_lock = threading.Lock()


class ParquetSource(RowSource):
    counts_from_footers = True

    def __init__(self, *arguments: Any) -> None:
        checks.import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
        super().__init__(*arguments)
        self._tables: dict[int, ParquetShard] = {}
        #: Of each shard that was opened.
        self._file_bytes: dict[int, int] = {}
        self._row_counts: dict[int, int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tables": {}}

    def size(self, shard: int, reading: ReadContext) -> int:
        if shard not in self._row_counts:
            with self._open(shard, reading):
                pass
        return self._row_counts[shard]

    def grain(self, shard: int, reading: ReadContext) -> int:
        with self._open(shard, reading) as (_, table):
            is_tiny = table.bytes * len(self) <= _KEPT_BYTES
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
        self, shard: int, source: ByteSource, table: ParquetShard, start: int, end: int, reading: ReadContext
    ) -> Iterator[Record]:
        maker = self._maker(shard, reading, table.byte_columns)
        for offset, (row, size) in enumerate(table.rows(source, start, end, reading.limits), start):
            yield maker.record(row, offset, size)

    @contextmanager
    def _open(self, shard: int, reading: ReadContext) -> Iterator[tuple[ByteSource, ParquetShard]]:
        with self._open_ranges(shard, reading) as source, parquet_errors():
            yield source, self._table(shard, source)

    def _table(self, shard: int, source: ByteSource) -> ParquetShard:
        size = source.size()
        if size is None:
            raise ConfigError(
                "Parquet is read in ranges, which a pipe or this server cannot give. Name the file or its store."
            )
        if not size:
            raise ShardError("empty", "it has zero bytes; write or copy it again")
        if self._file_bytes.get(shard, size) != size:
            raise changed_error(self.locations[shard])
        table = self._tables.get(shard) or ParquetShard(source, size, self._mapping, _KEPT_BYTES // len(self))
        with _tables_lock:
            self._tables.pop(shard, None)
            self._tables[shard], self._file_bytes[shard], self._row_counts[shard] = table, size, table.starts[-1]
            if len(self._tables) > _KEPT_FOOTERS:
                del self._tables[next(iter(self._tables))]
        return table
