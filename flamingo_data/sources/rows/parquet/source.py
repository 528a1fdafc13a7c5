"""Parquet files as shards."""

from __future__ import annotations

from typing import Any

from flamingo_data.sources.rows.columnar import KEPT_BYTES, ColumnarSource
from flamingo_data.sources.rows.parquet.table import ParquetShard
from flamingo_data.stores.streams import ByteSource


class ParquetSource(ColumnarSource):
    _kind, _most_kept_tables = "Parquet", 128

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tables": {}}

    def _read_table(self, source: ByteSource, size: int) -> ParquetShard:
        return ParquetShard(source, size, self._mapping, KEPT_BYTES // len(self))
