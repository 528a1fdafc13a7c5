"""Images and videos that a row names by their paths."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from flamingo_data.common.media_types import IMAGE, kind_of_suffix
from flamingo_data.errors import BadSample, ShardError
from flamingo_data.sources.archives.members import Archives, MemberPath
from flamingo_data.sources.media_root import MediaRoot, OutsidePath, file_name
from flamingo_data.stores.locations import has_wildcard, label_of, scheme_of
from flamingo_data.stores.object_stores import list_shards
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.slices import InMemory
from flamingo_data.stores.streams import ByteSource, ObjectFacts, ReadContext

_LONGEST_NAME_BYTES, _LONGEST_PATH_BYTES = 255, 4096
# S3 and Google Cloud Storage allow 1,024 bytes after the bucket.
_LONGEST_KEY_BYTES = 1024


class LooseFiles(NamedTuple):
    """The origin of members whose addresses are locations, or paths in archives. Each is read once a task wants it."""

    reading: ReadContext
    storage_options: Mapping[str, Any] | None
    #: The folders that the files must lie in, and those at which a relative path may start.
    root: MediaRoot | None = None
    starts: Sequence[str] = ()

    def address_of(self, path: str) -> str | OutsidePath | None:
        """For a path that a task finds inside a record. None if paths have no folder to start at, or it is a URL."""
        if not (self.root and (self.starts or self.root.archives)) or "://" in (path := file_name(path)):
            return None
        return self.root.resolve(path, *self.starts)

    def fetch(self, address: str | OutsidePath) -> bytes:
        if isinstance(address, MemberPath):
            return self._archives.fetch(address, self.reading, self.storage_options)
        limits = self.reading.limits
        with _as_sample_error(address) as location:
            with closing(open_bytes(location, self.reading, self.storage_options)) as source:
                data = source.read(0, limits.member_bytes + 1)
            if source.failure:
                raise source.failure
        if len(data) > limits.member_bytes:
            raise BadSample("member_too_large", limits.exceeded("member_bytes", f"{label_of(location)} is large"))
        return data

    def open(self, address: str | OutsidePath) -> ByteSource:
        """The file with its size, to be read by range. One that is compressed, or has no ranges, is fetched whole."""
        if isinstance(address, MemberPath):
            return self._archives.open(address, self.reading, self.storage_options)
        with _as_sample_error(address) as location:
            if (source := open_bytes(location, self.reading, self.storage_options, ObjectFacts())).size() is not None:
                return source
        source.close()
        return InMemory(self.fetch(address))

    def files_in(self, address: str) -> list[str]:
        """The images in a folder, with `2.jpg` before `10.jpg`. A web server lists no folders."""
        if isinstance(address, MemberPath):
            return sorted(self._archives.images_in(address), key=_by_numbers)
        scheme = None if _is_too_long(address) else scheme_of(address)
        if scheme == "file":
            names = os.listdir(address) if os.path.isdir(address) else []
            files = [os.path.join(address, name) for name in names if not name.startswith(".")]
        elif scheme in (None, "http", "https") or kind_of_suffix(address) or has_wildcard(address):
            return []
        else:
            files = list_shards(address, self.reading.limits, self.storage_options)
        return sorted((file for file in files if kind_of_suffix(file) == IMAGE), key=_by_numbers)

    def has(self, address: str | OutsidePath) -> bool:
        if isinstance(address, MemberPath):
            return self._archives.has(address)
        try:
            with _as_sample_error(address) as location:
                if scheme_of(location) == "file":
                    return os.path.exists(location)
                with closing(open_bytes(location, self.reading, self.storage_options, ObjectFacts())) as source:
                    source.size()
        except BadSample:
            return False
        return True

    def locations_of(self, address: str) -> list[str]:
        """Of the file itself, or of the archives that hold it."""
        return self._archives.locations_of(address) if isinstance(address, MemberPath) else [address]

    @property
    def _archives(self) -> Archives:
        assert self.root
        assert self.root.archives
        return self.root.archives


@contextmanager
def _as_sample_error(address: str | OutsidePath) -> Iterator[str]:
    """Gives the location, if it may be opened. A file that is then not found costs only its sample."""
    if isinstance(address, OutsidePath):
        raise address.error()
    if _is_too_long(address):  # Asked for it, a disk or a store would fail as if it were down.
        raise BadSample("missing_file", f"{label_of(address)[:200]}... is too long to be a file's name")
    try:
        yield address
    except ShardError as error:
        raise BadSample("missing_file", f"{label_of(address)}: {error.detail}") from None


def _by_numbers(name: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), name)


def _is_too_long(location: str) -> bool:
    if scheme_of(location) != "file":
        *_, key = unquote(location.partition("?")[0]).split("/", 3)
        return len(key.encode(errors="replace")) > _LONGEST_KEY_BYTES
    path = location.encode(errors="replace")
    return len(path) >= _LONGEST_PATH_BYTES or max(map(len, path.split(b"/"))) > _LONGEST_NAME_BYTES
