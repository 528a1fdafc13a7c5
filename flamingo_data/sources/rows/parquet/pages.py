"""Streams one column of bytes from any row of a row group, a value at a time.

pyarrow can only start at a row group's first row, and holds whole pages. A rank reads 64 ranges at once.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Callable, Union

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, ShardError
from flamingo_data.sources.rows.parquet.encodings import Cursor, Read, unpack_runs
from flamingo_data.sources.rows.parquet.unpacking import CODECS, PackedPage
from flamingo_data.stores.streams import ByteSource

#: A row's values: one, or one for each item of its list.
Cell = list[Union[bytes, BadSample, None]]
_LookUp = Callable[[int], Union[bytes, BadSample]]

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN = 0
# Thrift numbers the fields of a header. These are the page header's, and those of the header for each kind of page.
_KIND, _SIZE, _PACKED_SIZE, _DATA_HEADER, _DICTIONARY_HEADER, _DATA_HEADER_V2 = 1, 2, 3, 5, 7, 8
_VALUES, _ENCODING = 1, 2
_ENCODING_V2, _DEFINITION_BYTES, _REPETITION_BYTES, _IS_PACKED = 4, 5, 6, 7
_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}
_HOP_BYTES = 16 * 1024
# The places of smaller values would take too much memory to keep.
_LEAST_MARKED_VALUE_BYTES = 4096


class Buffer:
    """Reads `ahead` bytes more than it is asked for, but not past `end`."""

    def __init__(self, source: ByteSource, end: int, ahead: int) -> None:
        self._source, self._end, self.ahead = source, end, ahead
        self._data, self._base = b"", 0

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or size < 0 or offset + size > self._end:
            raise ShardError("damaged", "its Parquet data points past its own end; copy it again")
        start = offset - self._base
        data = self._data[start : start + size] if start >= 0 else b""
        if len(data) < size:
            top = offset + len(data)
            self._data = data + self._source.read(top, min(offset + size + self.ahead, self._end) - top)
            self._base, data = offset, self._data[:size]
            if len(data) < size:
                raise self._source.failure or ShardError("damaged", "it is cut short; copy it again")
        return data


@dataclass
class ColumnPage:
    """A page's header, and what reading it has shown. Threads may share it, as they all learn the same."""

    kind: int
    start: int
    end: int
    size: int
    details: dict[int, Any]
    #: The rows that start in it.
    rows: int | None
    block_starts: array[int] = field(default_factory=lambda: array("q"))
    value_starts: array[int] = field(default_factory=lambda: array("q", [0]))


def can_stream(column: Any, chunk: Any) -> bool:
    """Takes pyarrow's schema of a column, and its metadata in one row group."""
    is_known = chunk.compression in CODECS and _ENCODINGS.issuperset(chunk.encodings)
    return column.physical_type == "BYTE_ARRAY" and column.max_repetition_level <= 1 and is_known


class ColumnStream:
    """`known` holds the pages that were seen, by their offsets. With it, a later range finds its row at once."""

    def __init__(
        self,
        source: ByteSource,
        column: Any,
        chunk: Any,
        known: dict[int, ColumnPage] | None,
        ahead: int,
        limits: Limits,
    ) -> None:
        self._start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
        self._end, self._codec = self._start + chunk.total_compressed_size, chunk.compression
        self._repeats, self._defined = column.max_repetition_level, column.max_definition_level
        self._count = chunk.num_values
        self._buffer, self._known, self._ahead, self._limits = Buffer(source, self._end, 0), known, ahead, limits

    def cells(self, first: int) -> Iterator[Cell]:
        cell: Cell = []
        for starts_row, look_up, place in self._slots(first):
            if starts_row and cell:
                yield cell
                cell = []
            cell.append(None if place is None else look_up(place))
        if cell:
            yield cell

    def _slots(self, first: int) -> Iterator[tuple[bool, _LookUp, int | None]]:
        """For each value from row `first` on: whether it starts a row, and where to find it unless it is null."""
        row, dictionary, entries = -1, None, None
        self._buffer.ahead = _HOP_BYTES if first else self._ahead
        for page in self._pages():
            if page.kind == _DICTIONARY_PAGE:
                dictionary = page
                continue
            if page.rows is None or row + page.rows >= first:
                repeats, levels, read, start = self._levels(page)
                page.rows = repeats.count(0)
            if row + page.rows < first:
                row += page.rows
                continue
            self._buffer.ahead, count = self._ahead, levels.count(self._defined)
            if page.details[_ENCODING if page.kind == _DATA_PAGE else _ENCODING_V2] == _PLAIN or not count:
                look_up, places, entries = self._values(page, read, start), iter(range(count)), None
            elif dictionary:
                look_up = entries = entries or self._values(dictionary, self._content(dictionary, dictionary.start), 0)
                indices = read(start, page.size - self._bare_bytes(page) - start)
                places = iter(unpack_runs(indices[1:], indices[0], count))
            else:
                raise ValueError("a page's dictionary is missing")
            for repeat, level in zip(repeats, levels):
                row, place = row + (not repeat), next(places) if level == self._defined else None
                if row >= first:
                    yield not repeat, look_up, place

    def _pages(self) -> Iterator[ColumnPage]:
        offset = self._start
        while offset < self._end:
            page = self._known.get(offset) if self._known else None
            if page is None:
                cursor = Cursor(self._buffer.read, offset)
                header = cursor.struct()
                kind, details = (
                    header[_KIND],
                    header.get(_DATA_HEADER) or header.get(_DICTIONARY_HEADER) or header[_DATA_HEADER_V2],
                )
                # A dictionary may serve the whole file, but each of its entries takes four bytes.
                most = header[_SIZE] // 4 if kind == _DICTIONARY_PAGE else self._count
                if header[_PACKED_SIZE] < 0 or not 0 <= details[_VALUES] <= most:
                    raise ValueError("a page header is corrupt")
                rows = None if self._repeats else details[_VALUES]
                page = ColumnPage(
                    kind, cursor.position, cursor.position + header[_PACKED_SIZE], header[_SIZE], details, rows
                )
                if self._known is not None:
                    self._known[offset] = page
            yield page
            offset = page.end

    def _bare_bytes(self, page: ColumnPage) -> int:
        """The second kind of page leaves its levels uncompressed."""
        return (
            int(page.details[_DEFINITION_BYTES] + page.details[_REPETITION_BYTES]) if page.kind == _DATA_PAGE_V2 else 0
        )

    def _content(self, page: ColumnPage, start: int) -> Read:
        # It refers to no stream, so that a page's memory is freed as soon as the page is left.
        read_file = self._buffer.read

        def read(offset: int, size: int) -> bytes:
            if start + offset + size > page.end:
                raise ValueError("a value runs past its page")
            return read_file(start + offset, size)

        if self._codec == "UNCOMPRESSED" or (page.kind == _DATA_PAGE_V2 and not page.details.get(_IS_PACKED, True)):
            return read
        return PackedPage(self._codec, read, page.end - start, page.size - (start - page.start), page.block_starts).read

    def _levels(self, page: ColumnPage) -> tuple[list[int], list[int], Read, int]:
        """Repetition and definition levels, the page's content, and where its values start in that."""
        read, is_old = self._content(page, page.start + self._bare_bytes(page)), page.kind == _DATA_PAGE
        cursor, levels = Cursor(read) if is_old else Cursor(self._buffer.read, page.start), []
        for most, size in (
            (self._repeats, page.details.get(_REPETITION_BYTES)),
            (self._defined, page.details.get(_DEFINITION_BYTES)),
        ):
            if is_old:
                size = int.from_bytes(cursor.take(4), "little") if most else 0
            levels.append(unpack_runs(cursor.take(size or 0), most.bit_length(), page.details[_VALUES]))
        repetitions, definitions = levels
        return repetitions, definitions, read, cursor.position if is_old else 0

    def _values(self, page: ColumnPage, read: Read, base: int) -> _LookUp:
        """A function from a value's number in a page to its bytes. The page holds a length before each."""
        starts = page.value_starts if page.size > _LEAST_MARKED_VALUE_BYTES * page.details[_VALUES] else array("q", [0])
        limits = self._limits

        @lru_cache(1)  # Rows often repeat the image before them.
        def look_up(index: int) -> bytes | BadSample:
            for number in range(min(index, len(starts) - 1), index + 1):
                size = int.from_bytes(read(base + starts[number], 4), "little")
                starts[number + 1 : number + 2] = array("q", [starts[number] + 4 + size])
            if size > limits.member_bytes:
                return BadSample("member_too_large", limits.exceeded("member_bytes", f"a value has {size:,} bytes"))
            return read(base + starts[index] + 4, size)

        return look_up
