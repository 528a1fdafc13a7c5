"""The cache's one file, shared by all processes: a cursor, a hash table, and a ring in which new pieces replace old.

The file cannot outgrow its bound, and zeros are an empty table, so there is nothing to set up or to clean up. Only a
piece that matches its checksum is served, so whatever a kill, a full disk or a slow writer leaves behind is a miss.
"""

from __future__ import annotations

import fcntl
import os
import struct
import threading
import zlib
from contextlib import suppress
from pathlib import Path

KEY_BYTES = 16
_FILE_NAME = "flamingo-data-{}.cache"
_CURSOR = struct.Struct("<Q")
#: Key, position, length, checksum. Like the cursor, a position counts on through the laps.
_ENTRY = struct.Struct(f"<{KEY_BYTES}sQII")
_BUCKET_BYTES = 32 * _ENTRY.size
# Buckets seldom overflow until the average piece is under 8 kB.
_BYTES_PER_BUCKET = 128 * 1024


class Ring:
    def __init__(self, folder: str, max_bytes: int) -> None:
        path = Path(folder, _FILE_NAME.format(max_bytes))
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in set(path.parent.glob(_FILE_NAME.format("*"))) - {path}:  # It had another bound.
            with suppress(FileNotFoundError):
                other.unlink()
        self._file, self._lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), threading.Lock()
        self._buckets = max_bytes // _BYTES_PER_BUCKET
        self._start = (1 + self._buckets) * _BUCKET_BYTES
        self._capacity = max_bytes - max_bytes % 4096 - self._start

    def get(self, key: bytes) -> bytes | None:
        _, bucket = self._bucket(key)
        if (place := bucket.find(key)) % _ENTRY.size:
            return None
        _, position, length, checksum = _ENTRY.unpack_from(bucket, place)
        if length > self._capacity or position + self._capacity < self._cursor():
            return None
        piece = os.pread(self._file, length, self._start + position % self._capacity)
        return piece if len(piece) == length and _checksum(key, piece) == checksum else None

    def put(self, key: bytes, piece: bytes) -> None:
        if self.get(key) is not None:
            return
        checksum = _checksum(key, piece)
        with self._lock:  # A lock on a file keeps out only other processes. It ends with its holder.
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            try:
                position = self._reserve(key, len(piece), checksum)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)
        os.pwrite(self._file, piece, self._start + position % self._capacity)

    def _reserve(self, key: bytes, length: int, checksum: int) -> int:
        position = self._cursor()
        if length > (rest_of_lap := self._capacity - position % self._capacity):
            position += rest_of_lap
        os.pwrite(self._file, _CURSOR.pack(position + length), 0)
        offset, bucket = self._bucket(key)
        if (place := bucket.find(key)) % _ENTRY.size:
            ages = [(entry[1], entry[2]) for entry in _ENTRY.iter_unpack(bucket)]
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
