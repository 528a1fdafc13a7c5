"""The one reader of Parquet: its footer, and its columns in batches."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from flamingo_data.common import checks
from flamingo_data.common.limits import MB
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.rows.arrow_values import arrow_errors

PARQUET_MAGIC = b"PAR1"


class ParquetReader:
    """`file` is open and can seek. Given the `metadata` of an earlier reader, its footer is not read again."""

    def __init__(self, file: Any, metadata: Any = None) -> None:
        import pyarrow.parquet

        # Arrow's own allocator keeps about 10 MB for each thread that has read.
        self._reader = reader = pyarrow.parquet.ParquetReader(pyarrow.system_memory_pool())
        reader.open(file, metadata=metadata, buffer_size=MB // 4, pre_buffer=False, arrow_extensions_enabled=True)
        self.metadata = reader.metadata

    @property
    def schema(self) -> Any:
        return self._reader.schema_arrow

    def owners(self) -> list[str]:
        """Parquet stores each field of a nested column apart, as a leaf. For each leaf, the name of its column."""
        return [column for column, *_ in self._reader.column_paths]

    def leaf_batches(self, rows: int, groups: Sequence[int], leaves: Sequence[int]) -> Iterator[Any]:
        yield from self._reader.iter_batches(rows, groups, leaves, use_threads=False)

    def batches(self, rows: int, columns: Collection[str]) -> Iterator[Any]:
        """Arrow's batches of these columns, from the whole file."""
        leaves = [leaf for leaf, column in enumerate(self.owners()) if column in columns]
        return self.leaf_batches(rows, range(self.metadata.num_row_groups), leaves)


@contextmanager
def open_parquet(path: str, label: str) -> Iterator[ParquetReader]:
    """A local table, which messages call `label`. Damage is a `ConfigError`."""
    checks.import_extra("pyarrow.parquet", "parquet", f"Reading {label}")
    with open(path, "rb") as file:
        try:
            with arrow_errors("Parquet"):
                yield ParquetReader(file)
        except ShardError as error:
            raise ConfigError(f"{label}: {error.detail}.") from None
