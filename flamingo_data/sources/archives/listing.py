"""Lists an archive's members, without reading more of their data than is quicker than to skip."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ShardError
from flamingo_data.sources.archives.places import IN_TAR, PLACE, UNSUPPORTED, Listed
from flamingo_data.sources.archives.zips import ZIP_MAGIC, list_zip
from flamingo_data.sources.source import unpacked
from flamingo_data.sources.tar.members import BLOCK, Member, read_members
from flamingo_data.stores.gzipped import GZIP_MAGIC
from flamingo_data.stores.local import LocalFile
from flamingo_data.stores.locations import name_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ByteSource, ObjectFacts, ReadContext
from flamingo_data.stores.zstd import ZSTD_MAGICS

_LEAST_READ_BYTES, _MOST_READ_BYTES = 16 * 1024, 16 * MB
# A request takes about as long as fetching this much.
_BYTES_WORTH_SKIPPING = MB
_LOCAL_READ_BYTES = 4096
_MEMBERS_AT_ONCE, _REMOTE_MEMBERS_AT_ONCE = 4096, 64


def can_enter(source: ByteSource, head: bytes) -> bool:
    return source.size() is not None and not head.startswith((GZIP_MAGIC, *ZSTD_MAGICS))


def list_members(source: ByteSource, name: str, archive: int, limits: Limits) -> Iterator[Listed]:
    """The members of the archive with this file name and number, which can be entered. May raise `ShardError`."""
    size, head = source.size() or 0, source.read(0, BLOCK)
    if _is_zip(name, head):
        yield from list_zip(source, size, archive)
        return
    if is_local := isinstance(source, LocalFile):
        source.prefetch_end = 0  # It would read all the data between the headers.
    headers = source if is_local else _Skimmed(source)
    members = read_members(headers, head, 0, _any_size(limits), file_size=size, read_bytes=_LOCAL_READ_BYTES)
    while some := list(islice(members, _MEMBERS_AT_ONCE if is_local else _REMOTE_MEMBERS_AT_ONCE)):
        places = (PLACE.pack(archive, _storage(each), 0, each.start, each.size, each.size) for each in some)
        yield Listed([each.name.encode() for each in some], b"".join(places), some[-1].start / size)


def member_names(
    location: str, reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> Generator[str, None, None]:
    """An archive's names, read only as far as they are taken. It needs no index. May raise `ShardError`."""
    with closing(open_bytes(location, reading, storage_options, ObjectFacts())) as source:
        if can_enter(source, head := source.read(0, BLOCK)):
            for listed in list_members(source, name_of(location), 0, reading.limits):
                yield from map(decoded_name, listed.names)
            return
    if _is_zip(name_of(location), head):
        raise ShardError("damaged", "a zip is listed from its end, and its server gives no ranges")
    with closing(open_bytes(location, reading, storage_options)) as source:
        content, head = unpacked(source, source.read(0, BLOCK), BLOCK)
        yield from (member.name for member in read_members(content, head, 0, reading.limits))


def decoded_name(name: bytes) -> str:
    """Many programs write UTF-8 into a zip without saying so. Any other name is in the format's own code page."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("cp437")


def _is_zip(name: str, head: bytes) -> bool:
    return head.startswith(ZIP_MAGIC) or name.lower().endswith(".zip")


def _any_size(limits: Limits) -> Limits:
    """A member's size is judged when it is fetched, so that one index serves all limits."""
    return limits.model_copy(update={"member_bytes": sys.maxsize})


def _storage(member: Member) -> int:
    return IN_TAR if isinstance(member.content, (bytes, tuple)) else UNSUPPORTED


class _Skimmed(ByteSource):
    """A remote tar that is read for its headers: in ever longer runs among images, and in hops among clips."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self._data, self._base, self._last_offset = source, b"", 0, 0

    def read(self, offset: int, size: int) -> bytes:
        if not self._base <= offset <= offset + size <= self._base + len(self._data):
            is_dense = offset - self._last_offset < _BYTES_WORTH_SKIPPING
            ahead = min(4 * len(self._data), _MOST_READ_BYTES) if is_dense else 0
            self._data, self._base = self._source.read(offset, max(size, ahead, _LEAST_READ_BYTES)), offset
            self.failure = self._source.failure
        self._last_offset = offset
        return self._data[offset - self._base : offset - self._base + size]
