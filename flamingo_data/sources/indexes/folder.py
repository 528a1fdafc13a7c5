"""The cache of a machine's indexes. The first process to want one makes it while the others wait.

Each index has a folder for its versions. The kernel drops a dead process's locks, and a version gets its name only
when it is whole, so `kill -9` leaves nothing that is mistaken for one.
"""

from __future__ import annotations

import fcntl
import logging
import mmap
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from flamingo_data.common.digests import digest
from flamingo_data.errors import ConfigError, FlamingoDataError, StoreError

logger = logging.getLogger("flamingo_data")

T = TypeVar("T")

FOLDER_VARIABLE = "FLAMINGO_DATA_INDEXES"
#: Every index has a file of this name, which marks it as whole.
SUMMARY = "summary"


class IndexFolderError(ConfigError):
    """The cache cannot be written, or has no room."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Set {FOLDER_VARIABLE} to a folder of your own, on a local disk with room."


class IndexFolder:
    """One index. `identity` says of what, `version` changes when that does, and messages call it `label`."""

    def __init__(self, identity: object, version: str, label: str) -> None:
        self._versions, self._label = cache_root() / digest(identity, 16), label
        self.path = self._versions / version

    @property
    def is_made(self) -> bool:
        return (self.path / SUMMARY).exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._versions.mkdir(0o700, parents=True, exist_ok=True)
            if self._versions.stat().st_mode & 0o077:  # It holds data that other users may not be allowed to read.
                self._versions.chmod(0o700)
            with open(self._versions / "lock", "a") as lock:
                if not _try_lock(lock.fileno()):
                    logger.info(f"Waiting for another process to index {self._label}.")
                    fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    yield
                finally:
                    fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if another thread has forked meanwhile.
        except FlamingoDataError:
            raise
        except OSError as error:
            raise IndexFolderError(f"Cannot index {self._label} in {cache_root()}: {error.strerror or error}") from None

    @contextmanager
    def making(self) -> Iterator[Path]:
        """An empty folder to fill, which then becomes `path`. Call it while `locked`."""
        self.clear()
        (partial := self._versions / "partial").mkdir()
        try:
            yield partial
            (partial / SUMMARY).touch()
            for path in partial.iterdir():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            partial.rename(self.path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def held_by(self, owner: T) -> T:
        """Keep this version for as long as `owner` lives, since workers open it later. Call it while `locked`."""
        descriptor = os.open(self.path / SUMMARY, os.O_RDONLY)
        weakref.finalize(owner, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return owner

    def clear(self) -> None:
        """Remove what a killed process left, and the versions that no run holds. Call it while `locked`."""
        for folder in filter(Path.is_dir, self._versions.iterdir()):
            with open(folder / SUMMARY, "a") as summary:
                is_free = _try_lock(summary.fileno())
            if is_free:
                (folder / SUMMARY).unlink()  # First, since it is what marks an index as whole.
                shutil.rmtree(folder)


def cache_root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(FOLDER_VARIABLE) or f"{caches}/flamingo_data/indexes").expanduser().absolute()


def announce(label: str, partial: Path) -> None:
    logger.warning(f"Indexing {label} in {partial.parent}. This is done once on a machine.")


def map_file(path: Path) -> mmap.mmap | bytes:
    """A file of an index. Its pages are the machine's, so no process has a copy of its own."""
    try:
        with open(path, "rb") as file:
            if not file.seek(0, 2):
                return b""
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise StoreError(f"Cannot read the index {path.parent}: {error.strerror}. Start the run again.") from None
    mapped.madvise(mmap.MADV_RANDOM)
    return mapped


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
