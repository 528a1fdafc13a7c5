"""CSV and TSV files as shards."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, ConfigError, ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.cells import is_blank, is_missing, structured, typed_measure
from flamingo_data.sources.rows.csv_reader import CsvHeader, CsvLine, read_header, split_records
from flamingo_data.sources.rows.headers import check_header, is_text
from flamingo_data.sources.rows.json_reader import parse
from flamingo_data.sources.rows.records import RecordMaker
from flamingo_data.sources.rows.text_source import TextSource
from flamingo_data.sources.vocabulary import (
    CAPTION_FIELDS,
    IMAGE_FIELDS,
    KEY_FIELDS,
    MEASURE_FIELDS,
    MEDIA_FILE_FIELDS,
    RECORD_WEIGHT_FIELDS,
    TURN_FIELDS,
    TURN_WEIGHT_FIELDS,
    VERDICT_FIELDS,
    VIDEO_FIELDS,
)
from flamingo_data.stores.locations import name_of

_KNOWN = [*MEDIA_FILE_FIELDS, *CAPTION_FIELDS, *TURN_FIELDS, *KEY_FIELDS]
# A cell has no type. Only these columns are given one, so that an answer such as `[1, 2]` or `007` stays as it is.
_LISTS = frozenset((*IMAGE_FIELDS, *VIDEO_FIELDS, *TURN_FIELDS, "history", "options", "choices"))
_FLAGS = frozenset((*VERDICT_FIELDS, *RECORD_WEIGHT_FIELDS, *TURN_WEIGHT_FIELDS))
_FLAG = re.compile(r"true|false|(?:0|[1-9]\d{0,8})(?:\.\d{1,20})?", re.IGNORECASE | re.ASCII)


class _CsvRow(NamedTuple):
    offset: int
    cells: list[str]
    header: CsvHeader
    fault: str


class _CsvDialect(NamedTuple):
    header: CsvHeader
    #: Of the header.
    start: int
    before_row: re.Pattern[bytes] = re.compile(rb"[\r\n]+")

    def rows(self, pieces: Iterator[bytes], offset: int, limits: Limits) -> Iterator[_CsvRow]:
        for record in split_records(_lines(pieces, offset, limits), self.header.layout):
            if record.has_lost_track:
                raise ShardError("damaged", f"the row at byte {record.number:,} {record.fault.rstrip('.')}")
            if (fault := record.fault or self.header.excess(record.cells)) or self.header.is_row(record.cells):
                yield _CsvRow(record.number, record.cells, self.header, fault)


class CsvSource(TextSource[_CsvDialect]):
    _kind, _head_bytes = "a table", 64 * 1024

    def _dialect(self, shard: int, head: bytes, limits: Limits) -> _CsvDialect:
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise ShardError("damaged", "it is a workbook or a zip file; save the sheet as 'CSV UTF-8'")
        if not head.strip():
            raise ShardError("empty", "it holds no records")
        try:
            header, number = _header(name_of(self.locations[shard]), list(_lines(iter([head]), 0, limits)))
            check_header("its header", header.names, [])
        except ConfigError as error:
            raise ShardError("damaged", str(error).rstrip(".")) from None
        if not is_text("".join(header.names)) or (len(head) == self._head_bytes and len(head.splitlines()) == 1):
            raise ShardError("damaged", "it does not start with a header in UTF-8; save it as 'CSV UTF-8'")
        return _CsvDialect(header, number)

    def _records(self, rows: Iterator[_CsvRow], maker: RecordMaker) -> Iterator[Record]:
        for offset, cells, header, fault in rows:
            text = "".join(cells)
            if fault or not is_text(text):
                detail = f"its row {fault}" if fault else "its row is not UTF-8 text; save the file as 'CSV UTF-8'"
                yield maker.broken(offset, BadSample("malformed_csv", detail))
            else:
                yield maker.record({name: _typed(name, cell) for name, cell in header.pairs(cells)}, offset, len(text))


def _header(name: str, lines: list[CsvLine]) -> tuple[CsvHeader, int]:
    """With its offset. It is the first line, unless that is a lone title above a line with a column that we know."""
    first, offset, _ = read_header(name, iter(lines), [], "the header at byte")
    if len(first.names) == 1 and first.names[0] not in _KNOWN:
        later, later_offset, _ = read_header(name, iter(lines), [_KNOWN], "the header at byte")
        if len(later.names) > 1:
            return later, later_offset
    return first, offset


def _lines(pieces: Iterator[bytes], offset: int, limits: Limits) -> Iterator[CsvLine]:
    """Each has its offset for a number."""

    def whole() -> Iterator[bytes]:
        rest = b""
        for piece in pieces:
            *lines, rest = (rest + piece).splitlines(keepends=True)  # A last CR may be half of a line's end.
            yield from lines
            if len(rest) > limits.text_bytes:
                raise ShardError("damaged", limits.exceeded("text_bytes", "a line is too long"))
        yield from filter(None, [rest])

    for line in whole():
        text = line.rstrip(b"\r\n").decode(errors="surrogateescape").replace("\0", "\udc80")
        yield CsvLine(offset, text.lstrip("\ufeff").rstrip("\x1a") + "\n")
        offset += len(line)


def _typed(name: str, cell: str | None) -> Any:
    if name in _LISTS:
        return None if is_missing(cell) else structured(cell)
    if name in CAPTION_FIELDS:
        return None if is_blank(cell) else cell
    if name in MEASURE_FIELDS:
        return None if is_missing(cell) else typed_measure(name, cell)
    if name in _FLAGS and cell and _FLAG.fullmatch(cell):
        return parse(cell.lower().encode())
    return cell
