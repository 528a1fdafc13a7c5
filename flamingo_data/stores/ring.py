"""One cache file, shared by all processes: a cursor, a hash table, and a ring buffer of pieces.

New pieces overwrite the oldest, so the file never outgrows its bound. A file of zeros is an empty cache, so there is
nothing to set up. A piece is served only if its checksum matches, so a kill or a full disk just causes misses.
"""

from __future__ import annotations

import fcntl
import os
import struct
import threading
import weakref
import zlib
from pathlib import Path

from flamingo_data.common.limits import MB

KEY_BYTES = 16
LEAST_BYTES = MB
_CURSOR = struct.Struct("<Q")
#: Key, position, length, checksum. Positions and the cursor keep growing; modulo the capacity they are offsets.
_ENTRY = struct.Struct(f"<{KEY_BYTES}sQII")
_BUCKET_BYTES = 32 * _ENTRY.size
# Buckets seldom overflow until the average piece is under 8 kB.
_BYTES_PER_BUCKET = 128 * 1024


class Ring:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._file, self._lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), threading.Lock()
        weakref.finalize(self, os.close, self._file).atexit = False
        if os.fstat(self._file).st_mode & 0o077:  # It holds what only its owner's credentials could read.
            os.fchmod(self._file, 0o600)
        self._buckets = max_bytes // _BYTES_PER_BUCKET
        self._start = (1 + self._buckets) * _BUCKET_BYTES
        self.capacity = max_bytes - max_bytes % 4096 - self._start

    def get(self, key: bytes) -> bytes | None:
        _, bucket = self._bucket(key)
        if (place := bucket.find(key)) % _ENTRY.size:
            return None
        _, position, length, checksum = _ENTRY.unpack_from(bucket, place)
        if length > self.capacity or position + self.capacity < self._cursor():
            return None
        piece = os.pread(self._file, length, self._start + position % self.capacity)
        return piece if len(piece) == length and _checksum(key, piece) == checksum else None

    def has_room(self, length: int) -> bool:
        """Whether a piece of this length fits without overwriting another."""
        return self._cursor() + length <= self.capacity

    def put(self, key: bytes, piece: bytes) -> None:
        checksum = _checksum(key, piece)
        with self._lock:  # A lock on a file keeps out only other processes. It ends with its holder.
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            try:
                position = self._reserve(key, len(piece), checksum)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)
        os.pwrite(self._file, piece, self._start + position % self.capacity)

    def _reserve(self, key: bytes, length: int, checksum: int) -> int:
        position = self._cursor()
        if length > (rest_of_lap := self.capacity - position % self.capacity):
            position += rest_of_lap
        os.pwrite(self._file, _CURSOR.pack(position + length), 0)
        offset, bucket = self._bucket(key)
        if (place := bucket.find(key)) % _ENTRY.size:
            ages = [(start, size) for _, start, size, _ in _ENTRY.iter_unpack(bucket)]
            place = ages.index(min(ages)) * _ENTRY.size
        os.pwrite(self._file, _ENTRY.pack(key, position, length, checksum), offset + place)
        return position

    def _cursor(self) -> int:
        return int.from_bytes(os.pread(self._file, _CURSOR.size, 0), "little")

    def _bucket(self, key: bytes) -> tuple[int, bytes]:
        offset = (1 + int.from_bytes(key, "little") % self._buckets) * _BUCKET_BYTES
        return offset, os.pread(self._file, _BUCKET_BYTES, offset).ljust(_BUCKET_BYTES, b"\0")


def _checksum(key: bytes, piece: bytes) -> int:
    return zlib.crc32(piece, zlib.crc32(key))
