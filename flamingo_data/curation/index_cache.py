"""Makes the index of a key list or a table from its files, unless the machine has it already."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import MB, Limits
from flamingo_data.curation.index import Index, RepeatedKeyError, key_with_hash, write_index
from flamingo_data.curation.side_files import KeyBatch, Wanted, read_batches
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.indexes.folder import IndexFolder, announce
from flamingo_data.stores.locations import label_of, name_of, scheme_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ObjectFacts, ReadContext, changed_error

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
        folder = IndexFolder([_FORMAT, list(map(label_of, self._locations)), *self._wanted], version, self._label)
        with folder.locked():
            if not folder.is_made:
                with folder.making() as partial:
                    self._write(partial, version)
            return folder.held_by(Index(folder.path))

    def _write(self, partial: Path, version: str) -> None:
        announce(self._label, partial)
        try:
            write_index(partial, self._batches(partial), is_table=self._wanted.columns is not None)
        except RepeatedKeyError as error:
            key = key_with_hash(error.args[0], self._batches(partial))
            raise ConfigError(f"{self._label} has different rows for the key {key!r}. Keep one for each key.") from None
        if self._version() != version:
            raise changed_error(self._locations[0])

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
