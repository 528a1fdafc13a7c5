"""Arrow files as shards."""

from __future__ import annotations

import math

from flamingo_data.sources.rows.arrow.table import ArrowShard
from flamingo_data.sources.rows.columnar import ColumnarSource
from flamingo_data.stores.streams import ByteSource


class ArrowSource(ColumnarSource):
    # A file's layout is small, and costs a read for each of its batches.
    _kind, _most_kept_tables = "Arrow", math.inf

    def _read_table(self, source: ByteSource, size: int) -> ArrowShard:
        return ArrowShard(source, size, self._mapping)
