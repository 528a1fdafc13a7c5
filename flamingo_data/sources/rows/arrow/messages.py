"""Finds the messages of an Arrow file. A stream has no footer, and pyarrow would fetch each body to get past it."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from flamingo_data.stores.streams import ByteSource

SCHEMA, DICTIONARY, BATCH = 1, 2, 3

_FEATHER_MAGIC, _CONTINUATION = b"ARROW1\0\0", b"\xff\xff\xff\xff"
_PREFIX_BYTES, _USUAL_MOST_HEADER_BYTES = 8, 4096
# The numbers of the fields in Arrow's Message.fbs.
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_ROWS, _COMPRESSION = 0, 3


class ArrowMessage(NamedTuple):
    kind: int
    start: int
    body: int
    end: int
    #: These two are a batch's.
    rows: int = 0
    is_compressed: bool = False


class _FlatTable(NamedTuple):
    """A table of FlatBuffers, which starts `at` an offset in `data`."""

    data: bytes
    at: int

    def place_of(self, field: int) -> int | None:
        directory = self.at - self._unpack("<i", self.at)
        entry = 4 + 2 * field
        offset = self._unpack("<H", directory + entry) if entry < self._unpack("<H", directory) else 0
        return self.at + offset if offset else None

    def number(self, field: int, form: str) -> int:
        return 0 if (place := self.place_of(field)) is None else self._unpack(form, place)

    def table(self, field: int) -> _FlatTable:
        return _FlatTable(self.data, (self.place_of(field) or 0) + self.number(field, "<I"))

    def _unpack(self, form: str, at: int) -> int:
        if not 0 <= at <= len(self.data) - struct.calcsize(form):
            raise ValueError("a message's header is corrupt")
        [value] = struct.unpack_from(form, self.data, at)
        return value


def read_messages_of(source: ByteSource, size: int) -> Iterator[ArrowMessage]:
    """Damage raises `ValueError`."""
    start = len(_FEATHER_MAGIC) if source.read(0, len(_FEATHER_MAGIC)) == _FEATHER_MAGIC else 0
    while start < size:
        head = source.read(start, _USUAL_MOST_HEADER_BYTES)
        if not head.startswith(_CONTINUATION) or len(head) < _PREFIX_BYTES:
            raise ValueError(f"no message starts at byte {start:,}")
        if not (length := int.from_bytes(head[len(_CONTINUATION) : _PREFIX_BYTES], "little")):
            return
        if (body := start + _PREFIX_BYTES + length) > size:
            raise ValueError("it is cut short")
        header = head[_PREFIX_BYTES:] if body <= start + len(head) else source.read(start + _PREFIX_BYTES, length)
        table = _FlatTable(header, int.from_bytes(header[:4], "little"))
        message = ArrowMessage(table.number(_HEADER_TYPE, "<B"), start, body, body + table.number(_BODY_LENGTH, "<Q"))
        if message.end > size:
            raise ValueError("it is cut short")
        if message.kind == BATCH:
            batch = table.table(_HEADER)
            message = message._replace(rows=batch.number(_ROWS, "<q"), is_compressed=bool(batch.place_of(_COMPRESSION)))
        yield message
        start = message.end
