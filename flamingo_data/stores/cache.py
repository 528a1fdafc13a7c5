"""Caches remote bytes on a local disk. Chunks are aligned, so reads of any size and offset share them."""

from __future__ import annotations

import errno
import logging
import os
import time
from collections.abc import Mapping
from hashlib import blake2b
from itertools import groupby
from typing import Annotated, Any

from pydantic import AfterValidator, ByteSize, Field

from flamingo_data.common.checks import Model, PathText
from flamingo_data.common.limits import MB
from flamingo_data.errors import ConfigError
from flamingo_data.stores.locations import label_of, scheme_of
from flamingo_data.stores.per_process import PerProcess
from flamingo_data.stores.ring import KEY_BYTES, LEAST_BYTES
from flamingo_data.stores.ring_set import RingSet
from flamingo_data.stores.streams import ByteSource, RetryingStream

logger = logging.getLogger("flamingo_data")

CHUNK_BYTES = MB // 8
_MOST_CHUNKS_AT_ONCE = 128
_PAUSE_AFTER_ERROR_SECONDS = 60
_WRONG_FOLDER = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT, errno.ELOOP)


def _local_folder(folder: str) -> str:
    if not folder or scheme_of(folder) != "file":
        raise ValueError("must be a folder on this machine.")
    return os.path.abspath(os.path.expanduser(folder))


def _large_enough(size: int) -> int:
    if size < LEAST_BYTES:
        raise ValueError(f"must be at least {LEAST_BYTES:,} bytes, not {size:,}. It may have a unit, as in 200GB.")
    return int(size)


class Cache(Model):
    """Keeps remote bytes on a local disk, for all ranks and runs."""

    dir: Annotated[PathText, AfterValidator(_local_folder)] = Field(description="A folder on a local disk.")
    max_bytes: Annotated[ByteSize, AfterValidator(_large_enough)] = Field(description="Its bound, such as 200GB.")


class Storage(dict[str, Any]):
    """A store's `storage_options`, together with the cache that its reads go through."""

    cache: Cache | None = None


def storage_of(
    options: Mapping[str, Any] | None, cache: Cache | None, inherited: Mapping[str, Any] | None = None
) -> Storage:
    """Combine options and a cache. One that is None comes from `inherited`, as a source's come from its loader."""
    storage = Storage((inherited or {}) if options is None else options)
    storage.cache = cache or cache_of(inherited)
    return storage


def cache_of(options: Mapping[str, Any] | None) -> Cache | None:
    return options.cache if isinstance(options, Storage) else None


class _Disk:
    """The cache's files. After a disk error it stops writing for a while, and reads go on from the store."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._paused_until, self._has_met_unversioned = cache, 0.0, False
        self._rings: RingSet | None = None
        try:
            self._rings = RingSet(cache.dir, cache.max_bytes)
        except OSError as error:
            if error.errno in _WRONG_FOLDER:
                raise ConfigError(
                    f"cache.dir {cache.dir} cannot be used: {error}. Name a folder of your own."
                ) from None
            self._pause(error)

    def get(self, key: bytes) -> bytes | None:
        try:
            return self._rings.get(key) if self._rings else None
        except OSError as error:
            self._pause(error)
            return None

    def put(self, key: bytes, chunk: bytes) -> None:
        if time.monotonic() < self._paused_until:
            return
        if not self._rings:
            _disks.discard(self._cache)  # The next shard tries to open it again.
            return
        try:
            self._rings.put(key, chunk)
        except OSError as error:
            self._pause(error)

    def note_unversioned(self, location: str) -> None:
        if not self._has_met_unversioned:
            self._has_met_unversioned = True
            logger.warning("%s is not cached: its store gives no ETag or time that shows a change.", label_of(location))

    def _pause(self, error: OSError) -> None:
        if time.monotonic() >= self._paused_until:
            self._paused_until = time.monotonic() + _PAUSE_AFTER_ERROR_SECONDS
            logger.warning(
                "The cache in %s takes no more for now: %s. Reading goes on.", self._cache.dir, error.strerror
            )


_disks = PerProcess[_Disk]()


def cached(stream: RetryingStream, cache: Cache) -> ByteSource:
    """Wrap `stream` so that it reads through the cache.

    An object whose store shows no version is not cached, since a change would go unnoticed. Finding the version may
    cost one request.
    """
    disk = _disks.get(cache, lambda: _Disk(cache))
    if stream.size() == 0 or any(stream.facts.change_marks):
        return _CachedBytes(stream, disk)
    disk.note_unversioned(stream.location)
    return stream


class _CachedBytes(ByteSource):
    """Serves reads from cached chunks, and fetches and caches the missing ones."""

    def __init__(self, stream: RetryingStream, disk: _Disk) -> None:
        self._stream, self._disk = stream, disk
        self._identity = repr((stream.location, stream.facts.version)).encode()
        self._last_number, self._last_chunk = -1, b""  # Small reads often fall in the same chunk.

    def size(self) -> int | None:
        return self._stream.size()

    def read(self, offset: int, size: int) -> bytes:
        length, *_ = self._stream.facts.version
        end, parts = min(offset + size, length) if isinstance(length, int) else offset + size, []
        while offset < end:
            first = offset // CHUNK_BYTES
            numbers = range(first, min(-(-end // CHUNK_BYTES), first + _MOST_CHUNKS_AT_ONCE))
            for number, chunk in zip(numbers, self._chunks(numbers)):
                parts.append(chunk[offset - number * CHUNK_BYTES : end - number * CHUNK_BYTES])
                offset = end if len(chunk) < CHUNK_BYTES else (number + 1) * CHUNK_BYTES
                self._last_number, self._last_chunk = number, chunk
        return b"".join(parts)

    def _chunks(self, numbers: range) -> list[bytes]:
        """Return these chunks. Missing ones that are adjacent are fetched in one read."""
        found = {n: self._last_chunk if n == self._last_number else self._disk.get(self._key(n)) for n in numbers}
        chunks = []
        for is_missing, group in groupby(numbers, lambda number: found[number] is None):
            run = list(group)
            chunks += self._fetch(run) if is_missing else [found[number] or b"" for number in run]
        return chunks

    def _fetch(self, numbers: list[int]) -> list[bytes]:
        data = self._stream.read(numbers[0] * CHUNK_BYTES, len(numbers) * CHUNK_BYTES)
        chunks = [data[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES] for index in range(len(numbers))]
        self.failure = self._stream.failure
        for number, chunk in zip(numbers, chunks):
            if not self.failure:
                self._disk.put(self._key(number), chunk)
        return chunks

    def _key(self, number: int) -> bytes:
        return blake2b(b"%d %s" % (number, self._identity), digest_size=KEY_BYTES).digest()

    def close(self) -> None:
        self._stream.close()
