"""A record is one raw sample: a key, and members that are read only when a task asks for them."""

from __future__ import annotations

import gzip
import io
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import lru_cache, partial
from itertools import starmap
from operator import attrgetter
from typing import Any, Callable, NamedTuple, Protocol, cast

from flamingo_data.common.limits import MB, Limits
from flamingo_data.common.media_types import SIGNATURE_BYTES
from flamingo_data.errors import BadSample, Skip
from flamingo_data.sources.ranged_files import RangedFile
from flamingo_data.stores.slices import InMemory

_PACKED_TEXT = ("txt.gz", "json.gz", "jsonl.gz")
# As many as a rank's lanes have blocks open.
_OPEN_ORIGINS = 256
# A shorter file costs less in one request than in ranges.
_LONG_FILE_BYTES = 2 * MB


class Origin(Protocol):
    """Holds the members that are not read yet. Many records share it, and it can be pickled.

    It may also have `open(address)`, which gives a `ByteSource`, and `files_in(address)`, for a folder's addresses.
    """

    def fetch(self, address: Any) -> bytes: ...


class Members(Mapping[str, bytes]):
    """A record's members by suffix. Only a lookup reads one, and what it read stays behind when this is pickled."""

    def __init__(self, stored: Mapping[str, Any], origin: Origin | None) -> None:
        self.stored, self._origin = stored, origin
        self._fetched: dict[str, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Members, (self.stored, self._origin)

    def __getitem__(self, suffix: str) -> bytes:
        data = self._fetched.get(suffix, self.stored[suffix])
        if not isinstance(data, bytes):
            data = self._fetched[suffix] = self._load(data)
        return data

    def __contains__(self, suffix: object) -> bool:
        return suffix in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def changed(self, changes: Mapping[str, Any]) -> Members:
        """Each value is bytes, or taken from `stored`, or None to remove the member."""
        members = Members({k: v for k, v in {**self.stored, **changes}.items() if v is not None}, self._origin)
        members._fetched = {suffix: data for suffix, data in self._fetched.items() if suffix not in changes}
        return members

    @property
    def is_row(self) -> bool:
        """Whether it is from a table or a manifest, whose fields name its files."""
        return hasattr(self._origin, "address_of")

    def address_of(self, path: str) -> Any:
        """What `stored` would hold for the file at a path that the record names, or None if its source has no files."""
        address_of = getattr(self._origin, "address_of", None)
        return address_of(path) if address_of else None

    def ranged(self, suffix: str) -> RangedFile | None:
        """A long member that can be read in ranges. None if it is to be looked up whole."""
        stored, connect = self._fetched.get(suffix, self.stored[suffix]), getattr(self._origin, "open", None)
        if isinstance(stored, (bytes, _Gzipped)) or not connect:
            return None
        with closing(connect(stored)) as source:
            is_long = source.size() > _LONG_FILE_BYTES and not isinstance(source, InMemory)
            data = source.read(0, SIGNATURE_BYTES if is_long else source.size())
        if is_long:
            return RangedFile(partial(connect, stored), data)
        if not source.failure:
            self._fetched[suffix] = data
        return None

    def files_within(self, suffix: str) -> list[Callable[[], bytes]]:
        """If a member is a folder, what reads each of its images, in order."""
        stored, files_in = self.stored[suffix], getattr(self._origin, "files_in", None)
        addresses = files_in(stored) if files_in and isinstance(stored, str) else ()
        return [partial(self._load, address) for address in addresses]

    def unpacking(self, limits: Limits) -> Members:
        """With `txt` beside `txt.gz`, and so on. Only a lookup unpacks one."""
        if ".gz" not in "".join(self.stored):
            return self
        packed = {
            suffix[:-3]: _Gzipped(data, "text_bytes" if suffix.endswith(_PACKED_TEXT) else "member_bytes", limits)
            for suffix, data in self.stored.items()
            if suffix.endswith(".gz") and suffix[:-3] not in self.stored
        }
        return self.changed(packed) if packed else self

    def _load(self, stored: Any) -> bytes:
        if isinstance(stored, bytes):
            return stored
        if isinstance(stored, _Gzipped):
            return stored.unpack(self._load(stored.packed))
        assert self._origin
        return self._origin.fetch(stored)


class StoredFile(NamedTuple):
    """One member, for a decoder that may not want all of it."""

    members: Members
    suffix: str

    def ranged(self) -> RangedFile | None:
        return self.members.ranged(self.suffix)

    def files_within(self) -> Sequence[Callable[[], bytes]]:
        return self.members.files_within(self.suffix)


class _Gzipped(NamedTuple):
    packed: Any
    #: The name of the limit on its size.
    limit: str
    limits: Limits

    def unpack(self, data: bytes) -> bytes:
        pieces, room = [], getattr(self.limits, self.limit)
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                while room >= 0 and (piece := file.read(MB // 16)):
                    pieces.append(piece)
                    room -= len(piece)
        except (OSError, EOFError, zlib.error) as error:
            raise BadSample("corrupt_member", f"a member cannot be unpacked: {error}") from None
        if room < 0:
            reason = self.limit.replace("bytes", "too_large")
            raise BadSample(reason, self.limits.exceeded(self.limit, "a gzipped member unpacks to many bytes"))
        return b"".join(pieces)


class Record:
    """One raw sample. Reading its shard from `offset` yields it first.

    `members` holds each one's bytes, or its address in `origin`. `problem` is why no task should see the sample.
    """

    __slots__ = ("key", "members", "offset", "origin", "problem", "size")

    def __init__(
        self, key: str, offset: int, members: dict[str, Any], size: int, problem: Skip | None, origin: Origin | None
    ) -> None:
        self.key, self.offset, self.members = key, offset, members
        self.size, self.problem, self.origin = size, problem, origin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.key, self.offset, self.members, self.size, self.problem, self.origin)

    def read(self) -> Members:
        return Members(self.members, self.origin)


class _SealedRecord(Record):
    """For a process that only passes it on. Its members and its origin stay pickled."""

    __slots__ = ()

    def read(self) -> Members:
        return Members(pickle.loads(cast(bytes, self.members)), _unpickled_origin(self.origin))


class SealedRecords(list[Record]):
    """Records that cross to another process quickly, and from there on to a third."""

    def __reduce__(self) -> tuple[Any, ...]:
        if any(type(record) is not Record for record in self):
            return list, (list(self),)
        origins = {id(origin): origin for origin in map(attrgetter("origin"), self)}
        pickled = {number: pickle.dumps(origin) for number, origin in origins.items()}
        rows = [(r.key, r.offset, pickle.dumps(r.members), r.size, r.problem, pickled[id(r.origin)]) for r in self]
        return _sealed, (rows,)


def _sealed(rows: list[tuple[Any, ...]]) -> list[Record]:
    return list(starmap(_SealedRecord, rows))


_unpickled_origin: Callable[[Any], Origin | None] = lru_cache(_OPEN_ORIGINS)(pickle.loads)
