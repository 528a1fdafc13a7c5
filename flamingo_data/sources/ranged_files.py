"""A long file as a decoder wants it: open and seekable, with only the ranges fetched that it reads."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import BinaryIO, Callable, cast

from flamingo_data.common.limits import MB
from flamingo_data.stores.streams import ByteSource

# A jump fetches little. Reading on fetches twice as much each time, so that a store gets few requests.
_FIRST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = MB // 8, 4 * MB


class RangedFile:
    """It keeps nothing open, and can be pickled."""

    def __init__(self, connect: Callable[[], ByteSource], head: bytes) -> None:
        self._connect = connect
        #: Enough of its first bytes to tell its kind.
        self.head = head

    @contextmanager
    def open(self, mode: str = "rb") -> Iterator[BinaryIO]:
        with closing(self._connect()) as source:
            reader = _BlockReader(source)
            try:
                yield cast(BinaryIO, reader)
            finally:
                if reader.failure:  # It explains whatever the decoder has made of the missing bytes.
                    raise reader.failure


class _BlockReader(io.RawIOBase):
    def __init__(self, source: ByteSource) -> None:
        self._source, self._size, self._position = source, source.size() or 0, 0
        self._block, self._block_start = b"", 0
        #: Kept, since an exception does not pass through FFmpeg.
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise ValueError(f"it leads to byte {position}")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._size if size < 0 else min(self._size, self._position + size)
        if start >= end or self.failure:
            return b""
        if not self._block_start <= start <= end <= self._block_start + len(self._block):
            self._fetch(start, end)
        data = self._block[start - self._block_start : end - self._block_start]
        self._position += len(data)
        return data

    def _fetch(self, start: int, end: int) -> None:
        goes_on = 0 <= start - self._block_start <= len(self._block)
        held = self._block[start - self._block_start :] if goes_on else b""
        ahead = min(max(2 * len(self._block) * goes_on, _FIRST_BLOCK_BYTES), _LARGEST_BLOCK_BYTES)
        first, last = start + len(held), min(max(end, start + ahead), self._size)
        try:
            self._block, self._block_start = held + self._source.read(first, last - first), start
            self.failure = self._source.failure
        except Exception as error:
            self._block, self.failure = b"", error
