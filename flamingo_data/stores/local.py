"""Shards on a mounted file system."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from flamingo_data.common.limits import MB
from flamingo_data.errors import ShardError, StoreError
from flamingo_data.stores.errors import TransientError, check_open_files
from flamingo_data.stores.slices import SourceSlice
from flamingo_data.stores.streams import ByteSource, ObjectFacts, ReadContext, RetryingStream, changed_error

_PREFETCH_BYTES = 8 * MB
_MOST_OPEN_FILES = 64
_TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN)


class FileVersion(NamedTuple):
    size: int
    changed_ns: int
    inode: int

    @property
    def content(self) -> tuple[int, int]:
        """What shows a change of the bytes. The inode is left out, since some mounts renumber theirs."""
        return self.size, self.changed_ns


class LocalFile(ByteSource):
    """A file that any thread or process can read at any offset, so members stay on disk until a task wants them."""

    def __init__(self, path: str, reading: ReadContext, version: FileVersion | None = None) -> None:
        self.path, self._reading, self._prefetched_to = path, reading, 0
        self.version = version or _version_of(path, reading)
        self.prefetch_end = self.version.size

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalFile, (self.path, self._reading, self.version)

    def pin(self, facts: ObjectFacts) -> LocalFile:
        """Record this file's version in `facts`, or raise if it differs from the version that is already there."""
        facts.size, facts.version = facts.size or self.size(), facts.version or self.version.content
        if facts.version != self.version.content:
            raise changed_error(self.path)
        return self

    def size(self) -> int:
        return self.version.size

    def read(self, offset: int, size: int) -> bytes:
        if self._prefetched_to < min(offset + _PREFETCH_BYTES // 2, self.prefetch_end) > offset and hasattr(
            os, "posix_fadvise"
        ):
            # Headers are read in hops, which would defeat the kernel's read-ahead.
            start, self._prefetched_to = (
                max(offset, self._prefetched_to),
                min(offset + _PREFETCH_BYTES, self.prefetch_end),
            )
            with suppress(OSError):
                file = _shared_file(self.path, self.version)
                os.posix_fadvise(file.number, start, self._prefetched_to - start, os.POSIX_FADV_WILLNEED)
        return self.fetch((offset, max(0, min(size, self.version.size - offset))))

    def open(self, address: tuple[int, int]) -> ByteSource:
        return SourceSlice(self, *address)

    def fetch(self, address: tuple[int, int]) -> bytes:
        """Read exactly this offset and size, reopening the file after an I/O error."""
        offset, size = address
        self._reading.bytes_fetched += size
        try:
            file = _shared_file(self.path, self.version)
            data = os.pread(file.number, size, offset)
            if len(data) == size and _is_unchanged(file.number, self.version):
                return data
        except OSError:
            close_files()  # A stale handle stays stale.
        return _ReopeningFile(self.path, self._reading, self.version.content).read(offset, size)


class _Descriptor:
    """A file descriptor that closes with its last reference, so reads survive its eviction from the cache."""

    number = -1

    def __init__(self, path: str) -> None:
        flags = os.O_RDONLY | os.O_NONBLOCK  # A FIFO must not block the open.
        try:
            self.number = os.open(path, flags)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            close_files()  # They are kept only for speed.
            self.number = os.open(path, flags)

    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)


@lru_cache(_MOST_OPEN_FILES)
def _shared_file(path: str, version: FileVersion) -> _Descriptor:
    file = _Descriptor(path)
    if not _is_unchanged(file.number, version):
        raise changed_error(path)
    return file


def _is_unchanged(descriptor: int, version: FileVersion) -> bool:
    """Whether the file still has this version. A write updates the time first, so earlier reads were then valid too."""
    status = os.fstat(descriptor)
    return status.st_size == version.size and status.st_mtime_ns == version.changed_ns


close_files = _shared_file.cache_clear


def _version_of(path: str, reading: ReadContext) -> FileVersion:
    try:
        try:
            file = _Descriptor(path)
            status = os.fstat(file.number)
        except OSError as error:
            if error.errno not in _TRANSIENT_ERRORS:
                raise
            reading.retries += 1
            status = _ReopeningFile(path, reading, ()).wait_for_status()
    except StoreError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise ShardError("missing", "there is no such file") from None
    except OSError as error:
        check_open_files(error, path)
        raise _cannot_open(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise ShardError("damaged", "it is not a regular file; read a stream with 'pipe:cat NAME'")
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_ino)


def _cannot_open(path: str, error: OSError) -> StoreError:
    return StoreError(f"Cannot open {path}: {error.strerror}. Check its permissions and its mount.")


class _ReopeningFile(RetryingStream):
    """Reads by opening the file for each attempt, which recovers from a network mount's stale handles."""

    def __init__(self, path: str, reading: ReadContext, version: tuple[int, ...]) -> None:
        super().__init__(path, reading)
        self._check_version(*version)

    def wait_for_status(self) -> os.stat_result:
        self._next_piece(1)
        return self._status

    def _skip_to(self, offset: int) -> None:
        self.position = offset

    def _try_piece(self, most: int) -> bytes:
        try:
            with open(self.location, "rb", buffering=0) as file:
                piece, self._status = os.pread(file.fileno(), most, self.position), os.fstat(file.fileno())
                self._check_version(self._status.st_size, self._status.st_mtime_ns)
                return piece
        except StoreError:
            raise
        except FileNotFoundError:
            if not self.facts.version:
                raise
            raise changed_error(self.location) from None
        except OSError as error:
            check_open_files(error, self.label)
            final_error = None if error.errno in _TRANSIENT_ERRORS else _cannot_open(self.location, error)
            raise TransientError(str(error.strerror), final_error=final_error) from None
