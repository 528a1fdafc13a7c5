"""One Parquet file: what its footer says, and its rows."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ShardError
from flamingo_data.sources.rows.arrow_values import holds_media, rows_of
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.sources.rows.parquet.pages import Buffer, Cell, ColumnPage, ColumnStream, can_stream
from flamingo_data.sources.rows.parquet.reader import ParquetReader
from flamingo_data.sources.rows.parquet.unpacking import ReadAsFile
from flamingo_data.sources.rows.records import ByteColumns
from flamingo_data.sources.vocabulary import TEXT_FIELDS
from flamingo_data.stores.local import LocalFile
from flamingo_data.stores.streams import ByteSource

_SMALL_READ_BYTES = 64 * 1024
_LOCAL_READ_BYTES = MB // 4
_REMOTE_READ_BYTES = 2 * MB
_MOST_BATCH_ROWS = 256
# Each part of a row group reads the small columns again, up to its own rows.
_MOST_PARTS_WITH_REREADING = 16
# A file with so many row groups is only ever divided between them.
_MANY_GROUPS = 64


class _Leaf(NamedTuple):
    """The part of a column that holds its bytes."""

    number: int
    schema: Any


class ParquetShard:
    """Reads any range of a file's rows: images and texts from their pages, and the small columns through pyarrow.

    `keep_bytes` is how much it may keep of its small columns, which makes row groups cheap to enter.
    """

    def __init__(self, source: ByteSource, size: int, mapping: RowMapping, keep_bytes: int) -> None:
        self._size, reader = size, ParquetReader(ReadAsFile(Buffer(source, size, 0).read, size))
        self._metadata, schema = reader.metadata, reader.schema
        self._groups = [self._metadata.row_group(number) for number in range(self._metadata.num_row_groups)]
        self.starts = [0, *itertools.accumulate(group.num_rows for group in self._groups)]
        if not self.starts[-1]:
            raise ShardError("empty", "it has no rows")
        leaves = [self._metadata.schema.column(number) for number in range(self._metadata.num_columns)]
        owners = reader.owners()

        #: The columns that hold files' bytes, each with the number of its leaf.
        places = {
            each.name: owners.index(each.name) + _media_leaf(each.type) for each in schema if holds_media(each.type)
        }
        self.media = {name: leaf for name, leaf in places.items() if _is_bytes(leaves[leaf])}
        texts = {name: owners.index(name) for name in schema.names if name.lower() in TEXT_FIELDS}
        large = self.media or {name: leaf for name, leaf in texts.items() if _is_text(schema.field(name).type)}
        large = {
            name: leaf
            for name, leaf in large.items()
            if all(can_stream(leaves[leaf], group.column(leaf)) for group in self._groups)
        }
        wanted = mapping.needed(schema.names, self.media)
        self._large = {name: _Leaf(leaf, leaves[leaf]) for name, leaf in large.items() if name in wanted}
        self._measured = self._large.keys() & mapping.measured(schema.names, self.media)
        self._small = [leaf for leaf, name in enumerate(owners) if name in wanted and leaf != large.get(name)]
        nested = {each.name for each in schema if "binary" in str(each.type)} - self.media.keys()
        self.byte_columns = ByteColumns(list(self.media), nested)

        # From all columns, so that the order does not depend on which are read.
        self.bytes = sum(group.total_byte_size for group in self._groups)
        large_bytes = sum(
            group.column(leaf).total_uncompressed_size for group in self._groups for leaf in large.values()
        )
        self._small_bytes = max(1, self.bytes - large_bytes)
        self._is_kept = self._small_bytes <= keep_bytes and len(self._groups) < _MANY_GROUPS
        self._kept: dict[int, Any] = {}
        self._pages: dict[tuple[int, int], dict[int, ColumnPage]] = {}

    def cut(self, row: int) -> int:
        """Where the ranges on either side of `row` meet."""
        row = min(row, self.starts[-1])
        return self.starts[bisect.bisect_left(self.starts, row)] if len(self._groups) >= _MANY_GROUPS else row

    def grain(self, ranges: int) -> int:
        """The rows of a row group, or fewer if that is what it takes to have so many `ranges`."""
        parts = -(-ranges // len(self._groups)) if len(self._groups) < _MANY_GROUPS else 1
        if not self._is_kept:
            parts = min(parts, max(_MOST_PARTS_WITH_REREADING, self.bytes // self._small_bytes))
        return int(-(-max(group.num_rows for group in self._groups) // parts))

    def rows(self, source: ByteSource, start: int, end: int, limits: Limits) -> Iterator[tuple[dict[str, Any], int]]:
        """Each with its size: that of the task's large values, and an equal share of all other columns."""
        for number in range(bisect.bisect(self.starts, start) - 1, bisect.bisect_left(self.starts, end)):
            base, top = self.starts[number : number + 2]
            if (first := max(start, base) - base) < (stop := min(end, top) - base):
                rows = self._small_rows(source, number, first, stop)
                streams = {name: self._stream(source, number, name, first, stop, limits) for name in self._large}
                share = self._unmeasured_bytes(number) // (top - base)
                for _ in range(first, stop):
                    row, size = next(rows), share
                    for name, cells in streams.items():
                        row[name] = self._joined(name, row.get(name), cell := next(cells))
                        if name in self._measured:
                            size += sum(len(value) for value in cell if isinstance(value, bytes))
                    yield row, size

    def _unmeasured_bytes(self, number: int) -> int:
        group, measured = self._groups[number], {self._large[name].number for name in self._measured}
        leaves = (leaf for leaf in range(group.num_columns) if leaf not in measured)
        return sum(group.column(leaf).total_uncompressed_size for leaf in leaves)

    def _stream(
        self, source: ByteSource, number: int, name: str, first: int, stop: int, limits: Limits
    ) -> Iterator[Cell]:
        group, (leaf, column) = self._groups[number], self._large[name]
        chunk, most = group.column(leaf), _LOCAL_READ_BYTES if isinstance(source, LocalFile) else _REMOTE_READ_BYTES
        ahead = min(most, chunk.total_compressed_size * (stop - first) // group.num_rows + _SMALL_READ_BYTES // 4)
        known = self._pages.setdefault((number, leaf), {}) if stop - first < group.num_rows else None
        return ColumnStream(source, column, chunk, known, ahead, limits).cells(first)

    def _joined(self, name: str, rest: Any, cell: Cell) -> Any:
        """A column's value, from its bytes and from what pyarrow read of it, which is its paths."""
        if name not in self.media:
            return cell[0].decode(errors="surrogateescape") if isinstance(cell[0], bytes) else cell[0]
        if not self._large[name].schema.max_repetition_level:
            return rest if cell[0] is None else cell[0]
        if rest is None:
            return [] if cell == [None] else cell
        return [item if data is None else data for item, data in zip(rest, cell)]

    def _small_rows(self, source: ByteSource, number: int, first: int, stop: int) -> Iterator[dict[str, Any]]:
        if not self._small:
            yield from ({} for _ in range(first, stop))
            return
        batches = self._kept.get(number) or self._batches(source, number)
        if self._is_kept and stop - first < self._groups[number].num_rows:
            batches = self._kept[number] = list(batches)
        base = 0
        for batch in batches:
            if base + batch.num_rows > first:
                skipped = max(0, first - base)
                yield from rows_of(batch.slice(skipped, stop - base - skipped))
            base += batch.num_rows

    def _batches(self, source: ByteSource, number: int) -> Iterator[Any]:
        reader = ParquetReader(
            ReadAsFile(Buffer(source, self._size, _SMALL_READ_BYTES).read, self._size), self._metadata
        )
        rows = min(_MOST_BATCH_ROWS, max(1, MB // 4 * self.starts[-1] // self._small_bytes))
        yield from reader.leaf_batches(rows, [number], self._small)


def _is_bytes(leaf: Any) -> bool:
    return bool(leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE")


def _is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def _media_leaf(kind: Any) -> int:
    """The place of the bytes among the leaves of a column that holds media. Other fields may hold bytes too."""
    kind = getattr(kind, "value_type", kind)
    before = range(kind.get_field_index("bytes") if str(kind).startswith("struct") else 0)
    return sum(_count_leaves(kind.field(number).type) for number in before)


def _count_leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(number).type) for number in range(kind.num_fields)) or 1
