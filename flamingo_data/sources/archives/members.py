"""Finds a member by the path that a row gives, and reads it.

An index is a folder. `places` holds each member's `PLACE`, and `listings` the names of the images in each folder, for
clips that are stored as frames. `entries` is a hash table from each name that a member goes by to its number in
`places`, and from each `folder/` to offsets in `listings`. `summary` holds one of the names.
"""

from __future__ import annotations

import mmap
import pickle
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, lru_cache
from itertools import islice, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from flamingo_data.errors import BadSample, StoreError
from flamingo_data.sources.archives import zips
from flamingo_data.sources.archives.archive import Archive
from flamingo_data.sources.archives.finding import ARCHIVE_SUFFIXES
from flamingo_data.sources.archives.names import key_of
from flamingo_data.sources.archives.places import DEFLATED_IN_ZIP, IN_TAR, PLACE, UNSUPPORTED, MemberPlace
from flamingo_data.sources.indexes.folder import SUMMARY, map_file
from flamingo_data.sources.indexes.table import HashTable
from flamingo_data.stores.slices import InMemory, SourceSlice
from flamingo_data.stores.streams import ByteSource, ReadContext

PLACES, LISTINGS, ENTRIES, WIDTH = "places", "listings", "entries", 3
#: An entry's value is a number or an offset, plus this times its archive's number.
ARCHIVE = 1 << 40
#: Added to that, it marks a name that counts only if no other member has it. Such entries sort last.
FALLBACK = 1 << 63

_MOST_TWINS = 8


class MemberPath(str):
    """Stands in a record for a file that is to be found in the archives. It is the row's path, and no location."""

    __slots__ = ()


class AmbiguousPathError(StoreError):
    """A row's path fits several members that differ."""


class Archives:
    """The archives of one source, with their index in `folder`. Messages call them `label`."""

    def __init__(self, folder: Path, archives: Sequence[Archive], label: str) -> None:
        self._folder, self._archives, self.label = folder, archives, label
        self._table = HashTable(folder / ENTRIES, WIDTH)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._pickled,)  # It goes to a worker with every job.

    @property
    def example(self) -> str:
        """The name of an image or a video in them; empty if there is none."""
        return (self._folder / SUMMARY).read_bytes().decode()

    def has(self, path: str) -> bool:
        """Whether it is a member, or a folder of images."""
        return any(next(self._values(key_of(path) + ending), None) is not None for ending in (b"", b"/"))

    def images_in(self, folder: str) -> list[MemberPath]:
        """The images directly in a folder, by name. Empty if there is no such folder."""
        starts = (value % ARCHIVE for value in self._values(key_of(folder) + b"/"))
        listings = (self._listings[start : self._listings.find(b"\0", start)] for start in starts)
        names = {name for listing in listings for name in listing.decode().split("/")}
        return [MemberPath(f"{folder.rstrip('/')}/{name}") for name in sorted(names)]

    def locations_of(self, path: str) -> list[str]:
        """The archives that have such a member."""
        return [self._archives[place.archive].location for place in self._candidates(path)]

    def fetch(self, path: str, reading: ReadContext, storage_options: Mapping[str, Any] | None) -> bytes:
        return self._read(self.find(path, reading, storage_options), path, reading, storage_options)

    def open(self, path: str, reading: ReadContext, storage_options: Mapping[str, Any] | None) -> ByteSource:
        """The member as a range of its archive, unless it is compressed there."""
        place = self.find(path, reading, storage_options)
        if place.storage in (DEFLATED_IN_ZIP, UNSUPPORTED):
            return InMemory(self._read(place, path, reading, storage_options))
        source = self._archives[place.archive].open(reading, storage_options)
        start = place.start if place.storage == IN_TAR else zips.data_start(source, place, path)
        return SourceSlice(source, start, place.size)

    def find(self, path: str, reading: ReadContext, storage_options: Mapping[str, Any] | None) -> MemberPlace:
        """Several members count as one only if they hold the same bytes, as when two archives share an image."""
        if not (places := self._candidates(path)):
            raise BadSample("missing_file", f"{path[:500]!r} is not in {self.label}")
        if len(places) > 1 and not (
            len(places) <= _MOST_TWINS
            and len({place.size for place in places}) == 1
            and len({self._read(place, path, reading, storage_options) for place in places}) == 1
        ):
            labels = sorted({self._archives[place.archive].label for place in places})
            raise AmbiguousPathError(
                f"{path[:500]!r} could be several members of {' and '.join(labels[:3])}, which differ. Put its folder "
                "or its archive's name before it in the row, or give each source only its own archives as media_root."
            )
        return places[0]

    def _candidates(self, path: str) -> list[MemberPlace]:
        numbers = (value % ARCHIVE for value in islice(self._values(key_of(path)), _MOST_TWINS + 1))
        return [MemberPlace._make(PLACE.unpack_from(self._places, number * PLACE.size)) for number in numbers]

    def _values(self, key: bytes) -> Iterator[int]:
        """Those that fit the key best."""
        for values in self._readings(key):
            if (best := next(values, None)) is not None:
                yield best
                yield from values if best >= FALLBACK else takewhile(lambda value: value < FALLBACK, values)
                return

    def _readings(self, key: bytes) -> Iterator[Iterator[int]]:
        """A path is a member's name, or begins with where the member would lie if its archive were unpacked."""
        yield self._table.values(key)
        for slash in re.finditer(b"/", key):
            if numbers := self._archives_by_folder.get(key[: slash.start()]):
                values = self._table.values(key[slash.end() :])
                yield (value for value in values if value % FALLBACK // ARCHIVE in numbers)

    def _read(
        self, place: MemberPlace, path: str, reading: ReadContext, storage_options: Mapping[str, Any] | None
    ) -> bytes:
        if place.storage == UNSUPPORTED:
            detail = "is a link, is encrypted, or is compressed otherwise than with deflate; pack it again"
            raise BadSample("unsupported_member", f"{path[:500]!r} {detail}")
        if max(place.size, place.stored_bytes) > reading.limits.member_bytes:
            raise BadSample("member_too_large", reading.limits.exceeded("member_bytes", f"{path[:500]!r} is large"))
        with closing(self._archives[place.archive].open(reading, storage_options)) as source:
            if place.storage == IN_TAR:
                return source.read(place.start, place.size)
            return zips.read_member(source, place, path)

    @cached_property
    def _places(self) -> mmap.mmap | bytes:
        return map_file(self._folder / PLACES)

    @cached_property
    def _listings(self) -> mmap.mmap | bytes:
        return map_file(self._folder / LISTINGS)

    @cached_property
    def _archives_by_folder(self) -> dict[bytes, set[int]]:
        """For `a/coco/train.zip`, that is `train`, `coco/train` and `a/coco/train`, and `coco` and `a/coco`."""
        found: dict[bytes, set[int]] = {}
        for number, archive in enumerate(self._archives):
            label = unquote(archive.label) if archive.label.startswith("http") else archive.label
            stem = next((label[: -len(each)] for each in ARCHIVE_SUFFIXES if label.lower().endswith(each)), label)
            for parts in (key_of(folder).split(b"/") for folder in (stem, posixpath.dirname(stem))):
                for first in range(len(parts)):
                    found.setdefault(b"/".join(parts[first:]), set()).add(number)
        return found

    @cached_property
    def _pickled(self) -> bytes:
        return zlib.compress(pickle.dumps((self._folder, self._archives, self.label)))


@lru_cache(256)
def _restored(pickled: bytes) -> Archives:
    archives = Archives(*pickle.loads(zlib.decompress(pickled)))
    archives._pickled = pickled
    return archives
