"""Unpacks a gzipped shard as it is read."""

from __future__ import annotations

import zlib
from contextlib import suppress
from typing import Any

from flamingo_data.common.limits import MB
from flamingo_data.errors import ShardError
from flamingo_data.stores.streams import ByteSource, Stream

GZIP_MAGIC = b"\x1f\x8b\x08"


class GzipStream(Stream):
    """The unpacked bytes of `packed`. `head` is what the caller has already read from it."""

    def __init__(self, packed: ByteSource, head: bytes) -> None:
        super().__init__()
        self._packed, self._pending, self._packed_position = packed, head, len(head)
        self._restart(zlib.decompressobj(wbits=31))

    def _restart(self, inflater: Any) -> None:
        """Copy the inflater and start recording its calls, so that `_inflate` can replay them after an error."""
        self._inflater, self._copy, self._kept_bytes = inflater, inflater.copy(), 0
        self._calls: list[tuple[bytes, int]] = []

    def _next_piece(self, most: int) -> bytes:
        while True:
            if self._inflater.eof:  # Joined gzip files are one stream; zeros may pad them.
                self._pending = self._pending.lstrip(b"\0")
                if self._pending:
                    self._restart(zlib.decompressobj(wbits=31))
            if not self._inflater.eof and (piece := self._inflate(most)):
                return piece
            if not self._pending and not self._refill():
                return b""

    def _inflate(self, most: int) -> bytes:
        if self._kept_bytes > MB:
            self._restart(self._inflater)
        try:
            piece = self._inflater.decompress(self._pending, most)
        except zlib.error as error:
            # zlib drops a failed call's output. Going again byte by byte saves it, so that where the data ends
            # does not depend on the size of the reads, which differs after a resume.
            self.failure, saved = ShardError("damaged", f"its gzip data is corrupt ({error}); copy it again"), []
            with suppress(zlib.error):
                for call in self._calls:
                    self._copy.decompress(*call)
                for index in range(len(self._pending)):
                    saved.append(self._copy.decompress(self._pending[index : index + 1]))
            if not any(saved):
                raise self.failure from None
            return b"".join(saved)
        self._calls.append((self._pending, most))
        self._kept_bytes += len(self._pending)
        self._pending = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
        return piece

    def _refill(self) -> bool:
        self._pending = self._packed.read(self._packed_position, MB // 16)
        self._packed_position += len(self._pending)
        if not self._pending and (self._packed.failure or not self._inflater.eof):
            raise self._packed.failure or ShardError("damaged", "its gzip data is cut short; copy it again")
        return bool(self._pending)

    def close(self) -> None:
        self._packed.close()
