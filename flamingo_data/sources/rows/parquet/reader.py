"""The one reader of Parquet: its footer, and its columns as Python's values."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from flamingo_data.common import checks
from flamingo_data.common.limits import MB
from flamingo_data.errors import ConfigError, FlamingoDataError, ShardError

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
def parquet_errors() -> Iterator[None]:
    """Turns whatever a damaged file makes pyarrow raise into a `ShardError`."""
    import pyarrow

    try:
        yield
    except FlamingoDataError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise ShardError("damaged", f"it is not a whole Parquet file ({cause}); copy it again") from None


@contextmanager
def open_parquet(path: str, label: str) -> Iterator[ParquetReader]:
    """A local table, which messages call `label`. Damage is a `ConfigError`."""
    checks.import_extra("pyarrow.parquet", "parquet", f"Reading {label}")
    with open(path, "rb") as file:
        try:
            with parquet_errors():
                yield ParquetReader(file)
        except ShardError as error:
            raise ConfigError(f"{label}: {error.detail}.") from None


def rows_of(batch: Any) -> list[dict[str, Any]]:
    names = batch.schema.names
    return [dict(zip(names, values)) for values in zip(*map(values_of, batch.columns))]


def values_of(column: Any) -> list[Any]:
    """A value that Python has no type for, such as a time past the year 9999, does not cost its neighbours."""
    try:
        values: list[Any] = column.to_pylist()
    except (OverflowError, ValueError):
        values = list(map(_value, column))
    return [_with_json(value, column.type) for value in values] if "arrow.json" in str(column.type) else values


def _value(scalar: Any) -> Any:
    import pyarrow

    with suppress(OverflowError, ValueError):
        return scalar.as_py()
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(item) for name, item in scalar.items()}
    if isinstance(scalar, pyarrow.ListScalar):
        return list(map(_value, scalar.values))
    if isinstance(scalar, pyarrow.BinaryScalar):  # Text that is no UTF-8, which the task will say.
        return scalar.as_buffer().to_pybytes().decode(errors="surrogateescape")
    return _value(scalar.value) if isinstance(scalar.value, pyarrow.Scalar) else scalar.value  # A time, as a number.


def _with_json(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types, such as a turn's content, as JSON text."""
    if isinstance(value, list):
        return [_with_json(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, dict):
        return {name: _with_json(item, kind.field(name).type) for name, item in value.items()}
    if value and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
