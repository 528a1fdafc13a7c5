"""Byte sources that are a part of another, or that are already in memory."""

from __future__ import annotations

from flamingo_data.stores.streams import ByteSource


class SourceSlice(ByteSource):
    """The `size` bytes of `source` from `start` on. Closing it closes `source`."""

    def __init__(self, source: ByteSource, start: int, size: int) -> None:
        self._source, self._start, self._size = source, start, size

    def size(self) -> int:
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self._size - offset)
        data = self._source.read(self._start + offset, size) if size > 0 else b""
        self.failure = self._source.failure
        return data

    def close(self) -> None:
        self._source.close()


class InMemory(ByteSource):
    def __init__(self, data: bytes) -> None:
        self._data = data

    def size(self) -> int:
        return len(self._data)

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]
