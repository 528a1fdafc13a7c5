"""Reads parts of a compressed page without holding it whole.

Writers end a page only every thousand values or so, which for images is 30 MB to several GB.
"""

from __future__ import annotations

import io
from array import array
from contextlib import suppress
from typing import Any

from flamingo_data.common.limits import MB
from flamingo_data.sources.rows.parquet.encodings import Cursor, Read

CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI")

_BLOCK_BYTES = 64 * 1024
_MOST_PACKED_BLOCK_BYTES = 32 + _BLOCK_BYTES * 7 // 6
_WHOLE_PAGE_BYTES = MB
# Finding Snappy's blocks costs little in images, and much in text.
_WHOLE_TEXT_PAGE_BYTES = 4 * MB


class ReadAsFile(io.RawIOBase):
    """For pyarrow."""

    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        data = self._read(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


class PackedPage:
    """Unpacks a block at a time. `block_starts` grows with what is learnt, and may be shared between threads."""

    def __init__(self, codec: str, read: Read, packed_size: int, size: int, block_starts: array[int]) -> None:
        self._codec, self._read, self._packed_size, self._size = codec.lower(), read, packed_size, size
        self._block_starts = block_starts
        self._block, self._base = b"", 0
        self._stream: Any = None

    def read(self, offset: int, size: int) -> bytes:
        if offset + size > self._size:
            raise ValueError("a value runs past its page")
        pieces = []
        while size > 0:
            if not 0 <= offset - self._base < len(self._block):
                self._load(offset // _BLOCK_BYTES)
            pieces.append(self._block[offset - self._base : offset - self._base + size])
            if not pieces[-1]:
                raise ValueError("a page is shorter than its header says")
            offset, size = offset + len(pieces[-1]), size - len(pieces[-1])
        return b"".join(pieces)

    def _load(self, index: int) -> None:
        is_text = self._packed_size < 0.8 * self._size
        block = None
        if self._codec != "snappy" and self._size > _WHOLE_PAGE_BYTES:
            block = self._streamed_block(index)
        elif self._size > (_WHOLE_TEXT_PAGE_BYTES if is_text else _WHOLE_PAGE_BYTES):
            block = self._snappy_block(index)
        if block is None:
            self._block, self._base = self._unpack(self._read(0, self._packed_size), self._size), 0
        else:
            self._block, self._base = block, index * _BLOCK_BYTES

    def _unpack(self, packed: bytes, size: int) -> bytes:
        import pyarrow

        return bytes(pyarrow.decompress(packed, size, self._codec, asbytes=True))

    def _streamed_block(self, index: int) -> bytes:
        import pyarrow

        reached = self._base // _BLOCK_BYTES + 1
        if self._stream is None or index < reached:
            file = pyarrow.PythonFile(ReadAsFile(self._read, self._packed_size), "r")
            self._stream, reached = pyarrow.CompressedInputStream(file, self._codec), 0
        for _ in range(index - reached):
            self._stream.read(_BLOCK_BYTES)
        return bytes(self._stream.read(_BLOCK_BYTES))

    def _snappy_block(self, index: int) -> bytes | None:
        """Snappy's writers pack every 64 KB by themselves. The format allows otherwise, and then this gives None."""
        starts = self._block_starts
        if not starts:
            cursor = Cursor(self._read)
            cursor.varint()
            starts[:1] = array("q", [cursor.position])
        for number in range(min(index, len(starts) - 1), index + 1):
            size = min(_BLOCK_BYTES, self._size - number * _BLOCK_BYTES)
            packed = self._read(starts[number], min(_MOST_PACKED_BLOCK_BYTES, self._packed_size - starts[number]))
            if not (length := _packed_length(packed, size)):
                return None
            starts[number + 1 : number + 2] = array("q", [starts[number] + length])
        with suppress(OSError):
            preamble = bytes([size & 127 | 128, size >> 7 & 127 | 128, size >> 14])
            return self._unpack(preamble + packed[:length], size)
        return None


def _packed_length(packed: bytes, size: int) -> int | None:
    """Of the Snappy elements that make exactly `size` bytes."""
    place = 0
    with suppress(IndexError):
        while size > 0:
            tag = packed[place]
            kind, length = tag & 3, (tag >> 2) + 1
            if kind == 1:
                place, size = place + 2, size - 4 - (tag >> 2 & 7)
            elif kind:
                place, size = place + 2 * kind - 1, size - length
            elif length <= 60:
                place, size = place + 1 + length, size - length
            else:
                digits = length - 60
                length = int.from_bytes(packed[place + 1 : place + 1 + digits], "little") + 1
                place, size = place + 1 + digits + length, size - length
    return None if size else place
