"""Shards on a mounted file system."""

from __future__ import annotations

import errno
import os
import stat
import weakref
from typing import NamedTuple

from flamingo_data.errors import ShardError, StoreError
from flamingo_data.limits import MB
from flamingo_data.stores.streams import ByteSource, ReadContext, RetryingStream, TransientError, changed_error

_PREFETCH_BYTES = 8 * MB
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN)


class LocalFile(ByteSource):
    """Any thread may read any part, so large members can stay on disk until a worker wants them."""

    def __init__(self, path: str, reading: ReadContext) -> None:
        self.path, self._reading = path, reading
        try:
            self._descriptor = _open(path, reading)
        except StoreError:
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise ShardError("missing", "there is no such file") from None
        except OSError as error:
            raise StoreError(f"Cannot open {path}: {error.strerror}. Check its permissions and its mount.") from None
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ShardError("damaged", "it is not a regular file; read a stream with 'pipe:cat NAME'")
        self.size = status.st_size
        self._prefetched_to = 0

    def read(self, offset: int, size: int) -> bytes:
        if offset + _PREFETCH_BYTES // 2 > self._prefetched_to and hasattr(os, "posix_fadvise"):
            # Headers are read in hops, which would defeat the kernel's read-ahead.
            start = max(offset, self._prefetched_to)
            self._prefetched_to = offset + _PREFETCH_BYTES
            os.posix_fadvise(self._descriptor, start, self._prefetched_to - start, os.POSIX_FADV_WILLNEED)
        return self.read_whole(offset, max(0, min(size, self.size - offset)))

    def read_whole(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._descriptor, size, offset)
        except OSError:
            data = b""
        if len(data) < size:
            data = _ReopeningFile(self.path, self._reading, self.size).read(offset, size)
        return data

    def close(self) -> None:
        """Extents may outlive the scan, so the descriptor closes with the last reference to this object."""


def _open(path: str, reading: ReadContext) -> int:
    flags = os.O_RDONLY | os.O_NONBLOCK  # A FIFO must not block the open.
    try:
        return os.open(path, flags)
    except OSError as error:
        if error.errno not in _PASSING_ERRORS:
            raise
    reading.retries += 1
    _ReopeningFile(path, reading, None).read(0, 1)  # Waits for the mount to come back.
    return os.open(path, flags)


class Extent(NamedTuple):
    """A member that is still on disk."""

    file: LocalFile
    offset: int
    size: int

    def read(self) -> bytes:
        return self.file.read_whole(self.offset, self.size)


class _ReopeningFile(RetryingStream):
    """The slow way round an I/O error or a stale handle, as network file systems give."""

    def __init__(self, path: str, reading: ReadContext, size: int | None) -> None:
        super().__init__(path, reading)
        self._note_contact()
        self._check_version(size)

    def _skip_to(self, offset: int) -> None:
        self.position = offset

    def _try_piece(self, most: int) -> bytes:
        try:
            with open(self.location, "rb", buffering=0) as file:
                self._check_version(os.fstat(file.fileno()).st_size)
                return os.pread(file.fileno(), most, self.position)
        except StoreError:
            raise
        except FileNotFoundError:
            raise changed_error(self.location) from None
        except OSError as error:
            raise TransientError(error.strerror) from None

    def close(self) -> None:
        """Nothing stays open between pieces."""
