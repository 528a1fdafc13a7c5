"""JSON lines and JSON lists as shards. Sizes and offsets count bytes of unpacked UTF-8."""

from __future__ import annotations

import bisect
import codecs
import threading
from array import array
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from flamingo_data.common.files import encoding_of
from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import BadSample, ConfigError, ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.json_reader import BLANK, JsonText, has_lines, is_list, parse, split_lines, split_values
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.sources.source import unpacked
from flamingo_data.stores.streams import ByteSource, ReadContext, Stream, changed_error

_HEAD_BYTES = 4096
_LEAST_READ_BYTES = 16 * 1024
_MOST_READ_BYTES = MB
_index_lock = threading.Lock()


class _JsonFile(NamedTuple):
    #: None if the file can only be read from its start.
    size: int | None
    head: bytes


class JsonSource(RowSource):
    """Lines are entered anywhere. A list is read through once, to learn where its records start."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._files: dict[int, _JsonFile] = {}
        self._starts: dict[int, array[int]] = {}

    def size(self, shard: int, reading: ReadContext) -> int | None:
        if shard not in self._files:
            with self._open_ranges(shard, reading) as source:
                if source.size() is None:
                    self._files[shard] = _JsonFile(None, b"")
                else:
                    text, head = _as_utf8(source, source.read(0, _HEAD_BYTES))
                    self._files[shard] = _JsonFile(text.size(), head.lstrip(BLANK)[:16])
        return self._files[shard].size

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        with self._open_stream(shard, reading) as source:
            text, head = _as_utf8(source, source.read(0, _HEAD_BYTES))
            pieces = _pieces(text, offset, offset + _LEAST_READ_BYTES, head)
            is_empty = not offset
            texts = (
                split_lines(pieces, offset, reading.limits)
                if has_lines(head)
                else split_values(pieces, offset, reading.limits, in_list=is_list(head))
            )
            for record in self._records(shard, texts, reading):
                is_empty = False
                yield record
            if is_empty:
                raise ShardError("empty", "it holds no records")

    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        """A range owns the records that start in it."""
        size = self.size(shard, reading)
        with self._open_ranges(shard, reading) as source:
            if size is None:
                raise ConfigError("it can only be read from its start. Set shuffle: shards.")
            if source.size() != size:
                raise changed_error(self.locations[shard])
            if has_lines(head := self._files[shard].head):
                first = max(0, start - 1)
                texts = _within(split_lines(_pieces(source, first, end), first, reading.limits), start, end)
            else:
                starts = self._record_starts(shard, source, reading.limits)
                owned = range(bisect.bisect_left(starts, start), bisect.bisect_left(starts, end))
                if not owned:
                    return
                first = starts[owned.start]
                texts = split_values(_pieces(source, first, end), first, reading.limits, in_list=is_list(head))
                # The range with the last record reads on, to meet whatever fault follows.
                texts = islice(texts, len(owned) if owned.stop < len(starts) else None)
            yield from self._records(shard, texts, reading)

    def _record_starts(self, shard: int, source: ByteSource, limits: Limits) -> array[int]:
        with _index_lock:
            if shard not in self._starts:
                starts = array("q")
                with suppress(ShardError):
                    starts.extend(each.offset for each in split_values(_pieces(source, 0, 0), 0, limits, in_list=False))
                self._starts[shard] = starts or array("q", [0])
            return self._starts[shard]

    def _records(self, shard: int, texts: Iterator[JsonText], reading: ReadContext) -> Iterator[Record]:
        maker = self._maker(shard, reading)
        for each in texts:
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


class _Transcoded(Stream):
    def __init__(self, source: ByteSource, head: bytes) -> None:
        super().__init__()
        self._texts = codecs.iterdecode(_pieces(source, 0, 0, head), encoding_of(head), "surrogatepass")
        self._pending = b""

    def _next_piece(self, most: int) -> bytes:
        try:
            self._pending = self._pending or next(self._texts, "").encode(errors="surrogatepass")
        except UnicodeError as error:
            raise ShardError("damaged", f"it is not valid text ({error}); save it as UTF-8") from None
        piece, self._pending = self._pending[:most], self._pending[most:]
        return piece


def _as_utf8(source: ByteSource, head: bytes) -> tuple[ByteSource, bytes]:
    """The text of a file whose `head` is already read, and its own head."""
    source, head = unpacked(source, head, _HEAD_BYTES)
    if not encoding_of(head).startswith("utf-8"):
        source = _Transcoded(source, head)
        head = source.read(0, _HEAD_BYTES)
    if not head:
        raise source.failure or ShardError("empty", "it has zero bytes; write or copy it again")
    if head.lstrip(BLANK).startswith((b"<", b"version https://git-lfs", b"PAR1")):
        raise ShardError("damaged", f"it is not JSON, and starts with {head[:24]!r}; fetch it again")
    return source, head


def _pieces(source: ByteSource, offset: int, likely_end: int, head: bytes = b"") -> Iterator[bytes]:
    """The bytes from `offset` on. Past `likely_end`, reads start small again."""
    piece, size = head[offset:], _LEAST_READ_BYTES
    while piece := piece or source.read(offset, min(max(0, likely_end - offset) + size, _MOST_READ_BYTES)):
        yield piece
        offset, piece = offset + len(piece), b""
        size = min(4 * size, _MOST_READ_BYTES) if offset > likely_end else size
    if source.failure:
        raise source.failure


def _within(texts: Iterator[JsonText], start: int, end: int) -> Iterator[JsonText]:
    for each in texts:
        if (each.text or each.problem) and each.offset >= end:
            return
        if each.offset >= start:
            yield each
