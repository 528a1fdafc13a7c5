"""Reads an object in ranges, for stores whose driver returns each range whole and cannot stream."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Protocol

from flamingo_data.common.limits import MB
from flamingo_data.stores.errors import TransientError
from flamingo_data.stores.streams import ObjectFacts, ReadContext, RetryingStream

# Requests start small, because a resumed reader wants only the first bytes before it jumps.
_FIRST_BLOCK_BYTES = MB // 4
_LARGEST_BLOCK_BYTES = 8 * MB


class RangeStore(Protocol):
    """What a `BlockStream` needs of a `Store`."""

    location: str

    @property
    def key(self) -> Hashable: ...

    def stat(self) -> tuple[Any, ...]: ...

    def fetch(self, start: int, end: int) -> tuple[bytes, str | None]: ...


class BlockStream(RetryingStream):
    """Fetches one range at a time, each larger than the last, and checks that the object has not changed."""

    _renews_credentials = True

    def __init__(self, store: RangeStore, reading: ReadContext, facts: ObjectFacts | None) -> None:
        super().__init__(store.location, reading, facts, store=store.key)
        self._store, self._size = store, self.facts.size
        self._block, self._block_offset = b"", 0
        self._block_bytes = _FIRST_BLOCK_BYTES if self._reads_ahead else 2 * _LARGEST_BLOCK_BYTES

    def size(self) -> int | None:
        if not self.facts.version:
            self._next_piece(0)
        return self.facts.size

    def _skip_to(self, offset: int) -> None:
        self.position = offset

    def _try_piece(self, most: int) -> bytes:
        if self._size is None:
            self._size = self._checked_size()
        start = self.position
        if not 0 <= start - self._block_offset < len(self._block):
            end = min(start + self._block_bytes, self._size if self._reads_ahead else min(start + most, self._size))
            if start >= end or not most:
                return b""
            self._block, self._block_offset = self._fetch_block(start, end)
            self._block_bytes = max(self._block_bytes, min(4 * self._block_bytes, _LARGEST_BLOCK_BYTES))
        return self._block[start - self._block_offset : start - self._block_offset + most]

    def _fetch_block(self, start: int, end: int) -> tuple[bytes, int]:
        self.reading.requests += 1
        block, tag = self._store.fetch(start, end)
        self.reading.bytes_fetched += len(block)
        if not tag or tag not in self.facts.version:
            self._checked_size()  # Asked afterwards, so that no byte of another version is ever used.
        if len(block) == end - start:
            return block, start
        if len(block) != self._size:
            raise TransientError(f"asked for {end - start} bytes and got {len(block)}")
        self.facts.size = None  # The server ignored the range.
        return block, 0

    def _checked_size(self) -> int:
        self.reading.requests += 1
        size, *marks = self._store.stat()
        if not self.facts.version:
            self.facts.size = size
        self._check_version(size, *marks)
        return int(size)

    def close(self) -> None:
        """Called after an error. The next read checks the size again, and asks for little in case the link is slow."""
        self._size, self._block_bytes = None, _FIRST_BLOCK_BYTES
