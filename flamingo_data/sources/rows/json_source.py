"""JSON lines and JSON lists as shards. Sizes and offsets count bytes of unpacked UTF-8."""

from __future__ import annotations

import bisect
import codecs
import json
import re
import threading
from array import array
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import orjson

from flamingo_data.common.files import encoding_of
from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import BadSample, ConfigError, ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.sources.source import unpacked
from flamingo_data.stores.streams import ByteSource, ReadContext, Stream, changed_error

#: An offset, and the text of the record there or the reason that there is none.
_Texts = Iterator[tuple[int, "bytes | BadSample"]]

_HEAD_BYTES = 4096
_LEAST_READ_BYTES = 16 * 1024
_MOST_READ_BYTES = MB
_BLANK = b" \t\r\n\x1a" + codecs.BOM_UTF8
# The first object of a file of lines ends on its own line. That of an indented file has barely begun.
_NOT_LINES = re.compile(rb"\[|\{\s*\n")
_BETWEEN_VALUES = re.compile(r"[\s,\[\]\x1a\xef\xbb\xbf]*")
_index_lock = threading.Lock()


class _Layout(NamedTuple):
    #: None if the file can only be read from its start.
    size: int | None
    head: bytes


class JsonSource(RowSource):
    """Lines are entered anywhere. A list is read through once, to learn where its records start."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._layouts: dict[int, _Layout] = {}
        self._starts: dict[int, array[int]] = {}

    def size(self, shard: int, reading: ReadContext) -> int | None:
        if shard not in self._layouts:
            with self._open_ranges(shard, reading) as source:
                if source.size() is None:
                    self._layouts[shard] = _Layout(None, b"")
                else:
                    text, head = _as_utf8(source, source.read(0, _HEAD_BYTES))
                    self._layouts[shard] = _Layout(text.size(), head.lstrip(_BLANK)[:16])
        return self._layouts[shard].size

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        with self._open_stream(shard, reading) as source:
            text, head = _as_utf8(source, source.read(0, _HEAD_BYTES))
            pieces = _pieces(text, offset, offset + _LEAST_READ_BYTES, head)
            is_empty = not offset
            texts = (
                _lines(pieces, offset, reading.limits)
                if _has_lines(head)
                else _values(pieces, offset, reading.limits, head)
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
            if _has_lines(head := self._layouts[shard].head):
                first = max(0, start - 1)
                texts = _within(_lines(_pieces(source, first, end), first, reading.limits), start, end)
            else:
                starts = self._record_starts(shard, source, reading.limits)
                owned = range(bisect.bisect_left(starts, start), bisect.bisect_left(starts, end))
                if not owned:
                    return
                first = starts[owned.start]
                texts = _values(_pieces(source, first, end), first, reading.limits, head)
                # The range with the last record reads on, to meet whatever fault follows.
                texts = islice(texts, len(owned) if owned.stop < len(starts) else None)
            yield from self._records(shard, texts, reading)

    def _record_starts(self, shard: int, source: ByteSource, limits: Limits) -> array[int]:
        with _index_lock:
            if shard not in self._starts:
                starts = array("q")
                with suppress(ShardError):
                    starts.extend(offset for offset, _ in _values(_pieces(source, 0, 0), 0, limits, b""))
                self._starts[shard] = starts or array("q", [0])
            return self._starts[shard]

    def _records(self, shard: int, texts: _Texts, reading: ReadContext) -> Iterator[Record]:
        maker = self._maker(shard, reading)
        for offset, text in texts:
            try:
                if isinstance(text, BadSample):
                    raise text
                if not isinstance(row := _parsed(text), dict):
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
    if head.lstrip(_BLANK).startswith((b"<", b"version https://git-lfs", b"PAR1")):
        raise ShardError("damaged", f"it is not JSON, and starts with {head[:24]!r}; fetch it again")
    return source, head


def _parsed(text: bytes) -> Any:
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    try:  # The standard library is slower, but also reads the NaN that it writes.
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadSample("malformed_json", str(error)) from None


def _has_lines(head: bytes) -> bool:
    return not _NOT_LINES.match(head.lstrip(_BLANK))


def _pieces(source: ByteSource, offset: int, likely_end: int, head: bytes = b"") -> Iterator[bytes]:
    """The bytes from `offset` on. Past `likely_end`, reads start small again."""
    piece, size = head[offset:], _LEAST_READ_BYTES
    while piece := piece or source.read(offset, min(max(0, likely_end - offset) + size, _MOST_READ_BYTES)):
        yield piece
        offset, piece = offset + len(piece), b""
        size = min(4 * size, _MOST_READ_BYTES) if offset > likely_end else size
    if source.failure:
        raise source.failure


def _within(texts: _Texts, start: int, end: int) -> _Texts:
    for offset, text in texts:
        if offset >= end:
            return
        if offset >= start:
            yield offset, text


def _lines(pieces: Iterator[bytes], offset: int, limits: Limits) -> _Texts:
    parts, length = list[bytes](), 0

    def line() -> _Texts:
        if length > limits.text_bytes:
            yield offset, BadSample("text_too_large", limits.exceeded("text_bytes", f"a line has {length:,} bytes"))
        elif text := b"".join(parts).lstrip(_BLANK):
            yield offset, text

    for piece in pieces:
        start = 0
        while start < len(piece):
            end = piece.find(b"\n", start) + 1 or len(piece)
            length += end - start
            parts += [piece[start:end]] if length <= limits.text_bytes else []
            if piece[end - 1 : end] == b"\n":
                yield from line()
                offset, parts, length = offset + length, [], 0
            start = end
    yield from line()


def _values(pieces: Iterator[bytes], offset: int, limits: Limits, head: bytes) -> _Texts:
    """The items of a list, or indented objects that follow one another. As Latin-1, a character is a byte."""
    text, place, decoder, has_ended = "", 0, json.JSONDecoder(strict=False), False
    while True:
        gap = _BETWEEN_VALUES.match(text, place)
        assert gap
        try:
            _, stop = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            if has_ended and gap.end() == len(text) and ("]" in gap[0] or not head.lstrip(_BLANK).startswith(b"[")):
                return
            if has_ended or len(text) - place > limits.text_bytes:
                cause = getattr(error, "msg", "nested too deeply").removesuffix(" at")
                detail = f"the record at byte {offset + gap.end():,} is cut short or is not valid JSON ({cause})"
                raise ShardError("damaged", f"{detail}; repair it") from None
            more = next(pieces, b"").decode("latin-1")
            text, offset, place, has_ended = text[place:] + more, offset + place, 0, not more
        else:
            yield offset + gap.end(), text[gap.end() : stop].encode("latin-1")
            place = stop
