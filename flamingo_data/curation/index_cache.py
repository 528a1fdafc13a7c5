"""The cache of a machine's indexes. The first process to want one makes it while the others wait.

Each list or table has a folder for its versions. The kernel drops a dead process's locks, and an index gets its name
only when it is whole, so `kill -9` leaves nothing that is mistaken for one.
"""

from __future__ import annotations

import fcntl
import logging
import os
import shutil
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import MB, Limits
from flamingo_data.curation.index import Index, RepeatedKeyError, key_with_hash, write_index
from flamingo_data.curation.side_files import KeyBatch, Wanted, read_batches
from flamingo_data.errors import ConfigError, FlamingoDataError, ShardError
from flamingo_data.stores.locations import label_of, name_of, scheme_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ObjectFacts, ReadContext, changed_error

logger = logging.getLogger("flamingo_data")

FOLDER_VARIABLE = "FLAMINGO_DATA_INDEXES"
_FORMAT = 1
# Part of a version, so that an index with an older summary is made anew and then removed.
_SUMMARY_FORMAT = 3


class SideFiles:
    """The files of one list or table, in any store."""

    def __init__(
        self, locations: Sequence[str], wanted: Wanted, limits: Limits, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._locations, self._wanted, self._storage_options = locations, wanted, storage_options
        self._reading = ReadContext(limits)
        self._label = label_of(locations[0]) + (f" and {len(locations) - 1:,} more" if locations[1:] else "")

    def index(self) -> Index:
        """Their index from the cache. It is made now if the cache has none for the files as they are."""
        version = self._version()
        cache = _root() / digest([_FORMAT, list(map(label_of, self._locations)), *self._wanted], 16)
        try:
            cache.mkdir(0o700, parents=True, exist_ok=True)
            if cache.stat().st_mode & 0o077:  # It holds rows of files that other users may not be allowed to read.
                cache.chmod(0o700)
            with open(cache / "lock", "a") as lock:
                if not _try_lock(lock.fileno()):
                    logger.info(f"Waiting for another process to index {self._label}.")
                    fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    if not (cache / version / "summary").exists():
                        _clear(cache)
                        self._make(cache / "partial", version)
                    return _held(cache / version)
                finally:
                    fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, if another thread has forked meanwhile.
        except FlamingoDataError:
            raise
        except OSError as error:
            raise ConfigError(
                f"Cannot index {self._label} in {cache.parent}: {error.strerror or error}. "
                f"Set {FOLDER_VARIABLE} to a folder of your own, on a local disk with room."
            ) from None

    def _make(self, partial: Path, version: str) -> None:
        logger.warning(f"Indexing {self._label} in {partial.parent}. This is done once on a machine.")
        partial.mkdir()
        try:
            write_index(partial, self._batches(partial), is_table=self._wanted.columns is not None)
            if self._version() != version:
                raise changed_error(self._locations[0])
            for path in partial.iterdir():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            partial.rename(partial.with_name(version))
        except RepeatedKeyError as error:
            key = key_with_hash(error.args[0], self._batches(partial))
            raise ConfigError(f"{self._label} has different rows for the key {key!r}. Keep one for each key.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _batches(self, scratch: Path) -> Iterator[KeyBatch]:
        for location in self._locations:
            label, limits = label_of(location), self._reading.limits
            if scheme_of(location) == "file":
                yield from read_batches(location, label, self._wanted, limits)
                continue
            copy = scratch / f"copy-of-{name_of(location).rpartition('/')[2][-100:]}"
            with open(copy, "wb") as file:
                file.writelines(self._chunks(location))
            yield from read_batches(str(copy), label, self._wanted, limits)
            copy.unlink()

    def _version(self) -> str:
        return digest([_SUMMARY_FORMAT, *map(self._stamp, self._locations)], 16)

    def _stamp(self, location: str) -> object:
        """What changes when the file does."""
        if scheme_of(location) == "file":
            try:
                with open(location, "rb") as file:
                    status = os.fstat(file.fileno())
            except OSError as error:
                raise ConfigError(f"Cannot read {location}: {error.strerror}. Check the path.") from None
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        facts = ObjectFacts()
        with suppress(ShardError), closing(open_bytes(location, self._reading, self._storage_options, facts)) as source:
            source.size()
        if any(part is not None and not isinstance(part, int) for part in facts.version):
            return facts.version
        content = xxh3_128()  # The store tells at most the size.
        for chunk in self._chunks(location):
            content.update(chunk)
        return content.hexdigest()

    def _chunks(self, location: str) -> Iterator[bytes]:
        try:
            with closing(open_bytes(location, self._reading, self._storage_options)) as source:
                offset = 0
                while chunk := source.read(offset, 8 * MB):
                    offset += len(chunk)
                    yield chunk
                if source.failure:
                    raise source.failure
        except ShardError as error:
            raise ConfigError(f"Cannot read {label_of(location)}: {error.detail}. Check the address.") from None


def _root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get(FOLDER_VARIABLE) or f"{caches}/flamingo_data/indexes").expanduser().absolute()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _held(folder: Path) -> Index:
    """A shared lock keeps the folder for as long as the index lives, since workers open it later."""
    index, descriptor = Index(folder), os.open(folder / "summary", os.O_RDONLY)
    weakref.finalize(index, os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    return index


def _clear(cache: Path) -> None:
    """Remove what a killed process left, and the old versions that no run holds."""
    for folder in filter(Path.is_dir, cache.iterdir()):
        with open(folder / "summary", "a") as summary:
            is_free = _try_lock(summary.fileno())
        if is_free:
            (folder / "summary").unlink()  # First, since it is what marks an index as whole.
            shutil.rmtree(folder)
