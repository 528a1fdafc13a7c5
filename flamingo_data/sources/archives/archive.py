"""One archive, and the local copy that stands in for it if it cannot be entered."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.archives.listing import can_enter
from flamingo_data.sources.indexes.folder import IndexFolder, IndexFolderError, cache_root
from flamingo_data.sources.indexes.progress import on_all_cores
from flamingo_data.sources.source import unpacked
from flamingo_data.sources.tar.members import BLOCK
from flamingo_data.stores.local import FileVersion, LocalFile
from flamingo_data.stores.locations import label_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ByteSource, ObjectFacts, ReadContext, changed_error

logger = logging.getLogger("flamingo_data")

_COPY = "archive"
_COPIED_AT_ONCE_BYTES = 8 * MB
# A copy leaves free as much as it takes, up to this, so that a job can still write its logs.
_SPARE_BYTES = 1024 * MB


@dataclass
class Archive:
    location: str
    #: Every read is checked against these, and so needs no request to learn them.
    facts: ObjectFacts
    #: A digest that changes with its bytes.
    version: str
    stored_bytes: int
    needs_copy: bool
    #: What is read, if that is on a disk: the archive itself, or its copy.
    path: str | None = None
    file_version: FileVersion | None = None

    @classmethod
    def at(cls, location: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> Archive:
        facts = ObjectFacts()
        with naming(location), closing(open_bytes(location, ReadContext(limits), storage_options, facts)) as source:
            if not (head := source.read(0, BLOCK)):
                raise source.failure or ShardError("empty", "it has zero bytes; copy it again")
            length, *_ = facts.version
            stored_bytes, version = length if isinstance(length, int) else 0, digest([facts.version, head], 16)
            archive = cls(location, facts, version, stored_bytes, not can_enter(source, head))
            if isinstance(source, LocalFile):
                archive.path, archive.file_version = location, source.version
            return archive

    @property
    def label(self) -> str:
        return label_of(self.location)

    def open(self, reading: ReadContext, storage_options: Mapping[str, Any] | None) -> ByteSource:
        """Each read fetches only its own bytes."""
        if self.path is None:
            return open_bytes(self.location, reading, storage_options, self.facts)
        file = LocalFile(self.path, reading, self.file_version)
        file.prefetch_end = 0
        return file

    def copy_folder(self) -> IndexFolder:
        return IndexFolder(["copy", self.label], self.version, self.label)


@contextmanager
def naming(location: str) -> Iterator[None]:
    try:
        yield
    except ShardError as error:
        raise ConfigError(f"media_root's archive {label_of(location)} is {error.reason}: {error.detail}.") from None


def use_copies(archives: Sequence[Archive], limits: Limits, storage_options: Mapping[str, Any] | None) -> None:
    """Point the archives that cannot be entered at their copies, and make those that the machine lacks.

    A copy is one plain tar or zip, so no member's name ever becomes a path.
    """
    copied = [archive for archive in archives if archive.needs_copy]
    if lacking := [archive for archive in copied if not archive.copy_folder().is_made]:
        what = lacking[0].label + (f" and {len(lacking) - 1:,} more" if lacking[1:] else "")
        _clear_unfinished(lacking)
        total = sum(archive.stored_bytes for archive in lacking)
        _check_room(what, more_bytes=total, copy_bytes=total)
        logger.warning(f"Unpacking {what} in {cache_root()}. This is done once on a machine.")
        try:
            list(on_all_cores("Unpacking", partial(_copy, limits, storage_options), lacking, total))
        finally:
            _clear_unfinished(lacking)
    for archive in copied:
        archive.path = str(archive.copy_folder().path / _COPY)
        archive.file_version = LocalFile(archive.path, ReadContext(limits)).version


def _clear_unfinished(archives: Sequence[Archive]) -> None:
    """Free the room of their older copies, and of those that a killed process has begun."""
    for folder in map(Archive.copy_folder, archives):
        with folder.locked():
            if not folder.is_made:
                folder.clear()


def _copy(limits: Limits, storage_options: Mapping[str, Any] | None, archive: Archive) -> Iterator[int]:
    """Yields the stored bytes that it has read since the last time."""
    folder, reading = archive.copy_folder(), ReadContext(limits)
    with folder.locked():
        if folder.is_made:
            return
        with folder.making() as partial_folder:
            with naming(archive.location), closing(open_bytes(archive.location, reading, storage_options)) as source:
                for _ in _write(source, partial_folder / _COPY, archive.label):
                    yield reading.bytes_fetched
                    reading.bytes_fetched = 0
            if Archive.at(archive.location, limits, storage_options).version != archive.version:
                raise changed_error(archive.location)


def _write(source: ByteSource, path: Path, label: str) -> Iterator[None]:
    content, chunk = unpacked(source, source.read(0, BLOCK), BLOCK)
    with open(path, "wb") as file:
        while chunk:
            _check_room(label, len(chunk), file.tell())  # Nothing tells beforehand how large it will be.
            file.write(chunk)
            yield
            chunk = content.read(file.tell(), _COPIED_AT_ONCE_BYTES)
    if content.failure:
        raise content.failure


def _check_room(what: str, more_bytes: int, copy_bytes: int) -> None:
    needed = more_bytes + min(copy_bytes, _SPARE_BYTES)
    if (free := shutil.disk_usage(cache_root()).free) < needed:
        raise IndexFolderError(
            f"Cannot unpack {what}: that needs at least {needed / MB:,.0f} MB more, and {cache_root()} has "
            f"{free / MB:,.0f} MB free"
        )
