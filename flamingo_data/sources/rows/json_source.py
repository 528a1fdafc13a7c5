"""JSON lines and JSON lists as shards."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.json_reader import JsonText, has_lines, is_list, parse, split_lines, split_values
from flamingo_data.sources.rows.records import RecordMaker
from flamingo_data.sources.rows.text_files import pieces_of
from flamingo_data.sources.rows.text_source import TextSource
from flamingo_data.stores.streams import ByteSource, ReadContext


class _JsonDialect(NamedTuple):
    has_lines: bool
    is_list: bool
    start: int = 0
    before_row: re.Pattern[bytes] = re.compile(rb'\}\s*(?:,\s*)?(?=\{\s*")')

    def rows(self, pieces: Iterator[bytes], offset: int, limits: Limits) -> Iterator[JsonText]:
        if self.has_lines:
            return split_lines(pieces, offset, limits)
        return split_values(pieces, offset, limits, in_list=self.is_list)


class JsonSource(TextSource[_JsonDialect]):
    """Lines are entered anywhere. A list needs an index of where its records start."""

    _kind, _head_bytes = "JSON", 4096

    def indexed_count(self, shard: int, start: int, end: int, reading: ReadContext) -> int | None:
        return None if self._dialects[shard].has_lines else super().indexed_count(shard, start, end, reading)

    def _dialect(self, shard: int, head: bytes, limits: Limits) -> _JsonDialect:
        return _JsonDialect(has_lines(head), is_list(head))

    def _rows_in(self, shard: int, source: ByteSource, start: int, end: int, limits: Limits) -> Iterator[JsonText]:
        if not self._dialects[shard].has_lines:
            return super()._rows_in(shard, source, start, end, limits)
        first = max(0, start - 1)
        return _within(split_lines(pieces_of(source, first, end), first, limits), start, end)

    def _records(self, rows: Iterator[JsonText], maker: RecordMaker) -> Iterator[Record]:
        for each in rows:
            offset, text = each.offset, each.text
            try:
                if each.problem:
                    raise each.problem
                if not text:
                    continue
                if not isinstance(row := parse(text), dict):
                    raise BadSample("malformed_json", f"a record must be an object with named fields, not {row!r:.40}")
            except BadSample as problem:
                yield maker.broken(offset, BadSample(problem.reason, problem.detail))
            else:
                yield maker.record(row, offset, len(text))


def _within(texts: Iterator[JsonText], start: int, end: int) -> Iterator[JsonText]:
    for each in texts:
        if (each.text or each.problem) and each.offset >= end:
            return
        if each.offset >= start:
            yield each
