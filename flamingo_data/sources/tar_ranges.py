"""Enters a plain tar at any byte, with no index.

A position cuts a shard at the first change of key after its *anchor*: the first member of a sample whose header lies
at or past it. A range owns what lies between the cuts of its two ends.

A header found by searching may belong to a tar inside a member. In any doubt, a range walks from a header that is known
to be the shard's own. Each range also checks that the next one enters rightly, since only it knows the truth there.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.limits import MB, Limits
from flamingo_data.sources.records import Record, group_members, split_name
from flamingo_data.sources.tar import BLOCK, Member, is_header, read_members
from flamingo_data.stores.local import LocalFile
from flamingo_data.stores.streams import ByteSource

# A search starts this early, to see the PAX or long-name header of the anchor.
_LOOK_BACK_BYTES = 4 * BLOCK
# Headers are trusted once they have led this far without an end of archive. No range is usually shorter.
_TRUST_BYTES = 64 * 1024
_ALWAYS_WALKED_LOCAL_BYTES = 4 * MB
_SEARCH_BYTES = 32 * 1024
_PROBE_BYTES = 8 * 1024
_PROBED_MEMBERS = 16
_MOST_FETCHED_BYTES = 16 * MB
_STYLE = slice(257, 297)  # Magic, version and owner.
_CHECKSUM_DIGIT = re.compile(rb"[0-7 ]")


@dataclass
class TarProfile:
    """What a shard's first members show. It is learnt once."""

    size: int
    head: bytes
    #: None if a search cannot be trusted in this shard.
    style: bytes | None = None
    extensions: set[str] = field(default_factory=set)
    #: Reaches from the end of a sample's largest member to the next sample's name.
    ahead: int = 3 * BLOCK
    #: Offsets of members that walks have passed.
    marks: list[int] = field(default_factory=lambda: [0])


class _Buffer(ByteSource):
    """Adjacent bytes of a remote shard, so that none is fetched twice. A gap over `hop` is jumped."""

    def __init__(self, source: ByteSource, size: int, *, ahead: int, hop: int) -> None:
        self._source, self._size, self._ahead, self._hop = source, size, ahead, hop
        self._data, self._base = b"", -2 * _MOST_FETCHED_BYTES

    def read(self, offset: int, size: int) -> bytes:
        end, top = min(offset + size, self._size), self._base + len(self._data)
        if not self._base <= offset <= top + self._hop:
            self._data, self._base, top = b"", offset, offset
        if end > top:
            if len(self._data) > 2 * self._hop:
                self._data, self._base = self._data[min(offset, top) - self._base :], min(offset, top)
            self._data += self._source.read(top, min(end + self._ahead, self._size) - top)
            if self._source.failure:
                raise self._source.failure
        return self._data[offset - self._base : end - self._base]


def learn_profile(source: ByteSource, size: int, limits: Limits) -> TarProfile:
    buffer = _Buffer(source, size, ahead=_PROBE_BYTES, hop=0)
    profile, seen = TarProfile(size, buffer.read(0, BLOCK)), set()
    with suppress(ShardError):  # The range that holds the fault reports it.
        members = read_members(buffer, profile.head, 0, limits, file_size=size, read_bytes=0)
        largest = 0
        for name, _, start, length, _ in islice(members, _PROBED_MEMBERS):
            header, first_block = buffer.read(start - BLOCK, BLOCK), buffer.read(start, min(length, BLOCK))
            if is_header(first_block) or _search(header, 0) is None:
                return TarProfile(size, profile.head)
            profile.style, profile.ahead = header[_STYLE], min(start - largest + 2 * BLOCK, _SEARCH_BYTES)
            if (suffix := name.rpartition("/")[2].partition(".")[2]) in seen:
                break
            seen.add(suffix)
            largest = max(largest, length)
            profile.extensions.add(name.rpartition(".")[2])
    return profile


def _search(data: bytes, base: int) -> int | None:
    places = (digit.start() * BLOCK for digit in _CHECKSUM_DIGIT.finditer(data[151::BLOCK]))
    return next((base + place for place in places if is_header(data[place : place + BLOCK])), None)


class TarRange:
    def __init__(self, source: ByteSource, profile: TarProfile, limits: Limits, start: int, end: int) -> None:
        self._source, self._profile, self._limits, self._start, self._end = source, profile, limits, start, end
        self._file = source if isinstance(source, LocalFile) else None
        self._bytes = self._buffered(profile.ahead, _MOST_FETCHED_BYTES)
        self._owns = False
        if self._file:
            self._file.prefetch_end = end

    def records(self) -> Iterator[Record]:
        profile, start = self._profile, self._start
        if start >= min(self._end, profile.size):
            return
        if not self._file and (not start or profile.style):
            first = _look_back(start)
            self._bytes.read(first, min(self._end - first, _MOST_FETCHED_BYTES) - profile.ahead)
        members = self._entered() if start else self._owned(self._members(0))
        if members is None:
            self._bytes, self._owns = self._buffered(MB, 0), False
            members = self._owned(self._walk())
        try:
            yield from group_members(members, self._file)
        except ShardError as error:
            if not start or (self._owns and error.reason == "damaged"):
                raise

    def _buffered(self, ahead: int, hop: int) -> ByteSource:
        return self._file or _Buffer(self._source, self._profile.size, ahead=ahead, hop=hop)

    def _members(self, offset: int, joined: bool = True) -> Iterator[Member]:
        size, head, read_bytes = self._profile.size, self._profile.head, _PROBE_BYTES if self._file else 0
        return read_members(
            self._bytes, head, offset, self._limits, file_size=size, read_bytes=read_bytes, joined=joined
        )

    def _walk(self) -> Iterator[Member]:
        marks = self._profile.marks
        for member in self._members(max(mark for mark in marks if mark <= self._start)):
            if member[1] > marks[-1] + MB:
                marks.append(member[1])
            yield member

    def _is_walked(self, position: int) -> bool:
        return self._profile.style is None or (self._file is not None and position <= _ALWAYS_WALKED_LOCAL_BYTES)

    def _entered(self) -> Iterator[Member] | None:
        """The range's members, or None if the header that a search finds is in doubt."""
        if self._is_walked(self._start):
            return None
        found = self._first_header(self._start, self._end)
        if found is None:  # Both ends have the same anchor.
            return iter(())
        with suppress(ShardError):
            if self._is_trusted(found):
                return iter(list(self._owned(self._members(found, joined=False))))
        return None

    def _first_header(self, position: int, end: int) -> int | None:
        step = _SEARCH_BYTES if self._file else self._profile.ahead // BLOCK * BLOCK
        end = min(end + -end % BLOCK, self._profile.size)
        for base in range(_look_back(position), end, step):
            if (found := _search(self._bytes.read(base, min(step, end - base)), base)) is not None:
                return found
        return None

    def _is_trusted(self, found: int) -> bool:
        """It does not depend on where the range ends, so the range before can foresee the answer."""
        is_familiar = False
        with suppress(ShardError):
            for count, (name, _, start, size, _) in enumerate(self._members(found, joined=False), 1):
                header = self._bytes.read(start - BLOCK, BLOCK)
                may_be_cut = start - BLOCK == found and (header[99] or b"?" in header[:100])
                is_familiar = is_familiar or name.rpartition(".")[2] in self._profile.extensions
                if header[_STYLE] != self._profile.style or may_be_cut or (count > _PROBED_MEMBERS and not is_familiar):
                    return False
                if is_familiar and start + size > found + _TRUST_BYTES:
                    break
            return is_familiar
        return False

    def _owned(self, members: Iterator[Member]) -> Iterator[Member]:
        start, end, look_back = self._start, self._end, _look_back(self._end)
        first_key = anchor = last_key = None
        self._owns, near_end = not start, []
        for member in members:
            name, offset, data, size, content = member
            if data + size > look_back:
                near_end.append(range(data, data + size))
            if not self._owns or data - BLOCK >= end:
                if data - BLOCK < start or not (parts := split_name(name)):
                    continue
                key = parts[0]
                first_key = first_key or key
                self._owns = self._owns or key != first_key
                if anchor is None and data - BLOCK >= end:
                    anchor, last_key = member, key
                if (not self._owns and anchor) or (anchor and key != last_key):
                    break
                if not self._owns:
                    continue
            if not self._file and isinstance(content, tuple):
                member = name, offset, data, size, self._bytes.read(data, size)
            yield member
        if end < self._profile.size and not self._is_walked(end):
            self._check_next_entry(anchor, near_end)

    def _check_next_entry(self, anchor: Member | None, member_data: list[range]) -> None:
        found = self._first_header(self._end, self._profile.size)
        if found is not None and not any(found in data for data in member_data) and (not anchor or found <= anchor[1]):
            return
        theirs = None
        if found is not None:
            if not self._is_trusted(found):
                return
            try:
                members = self._members(found, joined=False)
                theirs = next((each for each in members if each[2] - BLOCK >= self._end and split_name(each[0])), None)
            except ShardError:
                pass
        if (theirs and (theirs[0], theirs[2])) != (anchor and (anchor[0], anchor[2])):
            raise ConfigError(
                f"a member near byte {self._end:,} holds a tar that looks like the shard itself, "
                "so the shard cannot be read in blocks. Set shuffle: shards, or compress such members."
            )


def _look_back(position: int) -> int:
    return max(0, position - position % BLOCK - _LOOK_BACK_BYTES)
