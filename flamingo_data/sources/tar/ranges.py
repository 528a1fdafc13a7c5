"""Enters a plain tar at any byte, with no index.

A position cuts a shard at the first change of key after its *anchor*: the first member of a sample whose header lies
at or past it. A range owns what lies between the cuts of its two ends.

A header found by searching may belong to a tar inside a member, and only a *walk* along all headers before it can rule
that out. So a range walks where that is cheap, and wherever it is in doubt: if the headers that it finds end early, or
are unlike the shard's first. Otherwise it trusts its search. The range before it knows the truth there, and refuses
the shard if only the shape of the samples stands between the next range and a member's inside.
"""

from __future__ import annotations

from bisect import bisect
from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain, islice
from typing import Callable

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.tar.grouping import group_members, key_of
from flamingo_data.sources.tar.members import BLOCK, Member, read_members
from flamingo_data.sources.tar.profiles import (
    PROBE_BYTES,
    PROBED_MEMBERS,
    STYLE,
    HeldBytes,
    TarProfile,
    extension_of,
    find_extended_header,
    find_header,
    learn_layout,
)
from flamingo_data.sources.tar.traits import Outline, Traits, outlines
from flamingo_data.stores.gzipped import GZIP_MAGIC
from flamingo_data.stores.local import LocalFile
from flamingo_data.stores.locations import scheme_of
from flamingo_data.stores.streams import ByteSource, ObjectFacts, ReadContext, changed_error
from flamingo_data.stores.zstd import ZSTD_MAGICS

# A search starts this early, to see the PAX or long-name header of the anchor.
_LOOK_BACK_BYTES = 4 * BLOCK
# bsdtar shortens a long path without a trace, so where a longer PAX header may end, its start is looked for.
_LONG_HEADER_BYTES = 32 * BLOCK
# So many samples must agree before a trait is taken for the shard's, or found to be lacking.
_COMPARED_SAMPLES = 12
# Headers are trusted once they have led this far, and past so many members, without an end of archive.
_TRUST_BYTES = 64 * 1024
_TRUST_MEMBERS, _TRUST_LOCAL_MEMBERS = 4, 16
_SEARCH_BYTES = 32 * 1024
_SPARE_PART = 24
# Each process walks a local shard once. These are the members that it may pass so, in a source and at least in a shard.
_WALKED_MEMBERS, _WALKED_MEMBERS_OF_A_SHARD = 100_000, 128
_MOST_MARKS = 2048
_REMEMBERED_SHARDS = 4096
# Only this many shards of a source are looked at closely. Each stands for those after it that begin alike.
_MODEL_SHARDS = 16

_Opener = Callable[[int, ReadContext, ObjectFacts], AbstractContextManager[ByteSource]]


class TarRanges:
    """`Source.size` and `Source.scan` for tars."""

    def __init__(self, locations: Sequence[str], open_shard: _Opener) -> None:
        self._locations, self._open = locations, open_shard
        self._profiles: OrderedDict[int, TarProfile | None] = OrderedDict()
        self._traits = Traits()

    def size(self, shard: int, reading: ReadContext) -> int | None:
        profile = self._profile(shard, reading)
        return profile.size if profile else None

    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        profile = self._profile(shard, reading)
        with self._open(shard, reading, profile.facts if profile else ObjectFacts()) as source:
            if not profile:
                raise ConfigError("it can only be read from its start. Set shuffle: shards.")
            if source.size() != profile.size:
                raise changed_error(self._locations[shard])
            yield from TarRange(source, profile, self._traits, reading.limits, start, end).records()

    def _profile(self, shard: int, reading: ReadContext) -> TarProfile | None:
        with suppress(KeyError):
            return self._profiles[shard]
        profile = self._profiles.setdefault(shard, self._learn(shard, reading))
        if len(self._profiles) > _REMEMBERED_SHARDS:
            self._profiles.popitem(last=False)
        return profile

    def _learn(self, shard: int, reading: ReadContext) -> TarProfile | None:
        location, facts, count = self._locations[shard], ObjectFacts(), len(self._locations)
        if scheme_of(location) == "pipe":
            return None
        with self._open(shard, reading, facts) as source:
            if isinstance(source, LocalFile):
                source.prefetch_end = 0
            head = source.read(0, PROBE_BYTES)  # The answer also tells the size.
            if source.failure or not head:
                raise source.failure or ShardError("empty", "it has zero bytes; write or copy it again")
            if not (size := source.size()) or head.startswith((GZIP_MAGIC, *ZSTD_MAGICS)):
                return None
            model = None
            if (first := shard - shard % -(-count // _MODEL_SHARDS)) != shard:
                with suppress(ShardError):
                    model = self._profile(first, reading)
            layout, first_key = learn_layout(source, size, head, reading.limits, model.layout if model else None)
        members = max(_WALKED_MEMBERS // count, _WALKED_MEMBERS_OF_A_SHARD) if isinstance(source, LocalFile) else 0
        walked = size if layout.style is None else members * layout.sample_bytes // layout.members
        return TarProfile(size, head[:BLOCK], facts, layout, walked, Outline(first_key, layout.members))


class TarRange:
    def __init__(
        self, source: ByteSource, profile: TarProfile, traits: Traits, limits: Limits, start: int, end: int
    ) -> None:
        self._traits = traits
        self._source, self._profile, self._layout, self._limits = source, profile, profile.layout, limits
        self._start, self._end = start, min(end, profile.size)
        self._file = source if isinstance(source, LocalFile) else None
        self._bytes = self._held(self._layout.ahead)
        self._owns = not start

    def records(self) -> Iterator[Record]:
        if self._start >= self._end:
            return
        walks = self._start <= self._profile.walked_bytes or self._profile.holds_tars
        members = None if walks else self._entered()
        try:
            if members is None:
                self._owns = not self._start
                members = self._loaded(self._owned(self._walked()))
            yield from group_members(members, self._file)
        except ShardError as error:
            # Damage before this range's first cut is another's to report, and only the first can tell an empty shard.
            if {"damaged": self._owns, "empty": not self._start}.get(error.reason, True):
                raise

    def _held(self, ahead: int) -> LocalFile | HeldBytes:
        room = min(self._end - self._start, 16 * MB) + 2 * MB
        return self._file or HeldBytes(self._source, self._profile.size, ahead=ahead, room=room)

    def _members(self, offset: int, joined: bool = True) -> Iterator[Member]:
        size, head, least = self._profile.size, self._profile.head, None if self._file else 0
        return read_members(self._bytes, head, offset, self._limits, file_size=size, read_bytes=least, joined=joined)

    def _loaded(self, members: Iterator[Member]) -> Iterator[Member]:
        """A local file's members stay where they are until a task wants them."""
        if self._file:
            return members
        fetch = self._bytes.fetch
        return (Member(name, at, to, n, fetch(it) if isinstance(it, tuple) else it) for name, at, to, n, it in members)

    def _expect(self, start: int, end: int) -> None:
        """All of these bytes will be wanted."""
        if isinstance(self._bytes, HeldBytes):
            self._bytes.expected = range(start, end)
        else:
            self._bytes.prefetch_end = end

    def _beyond(self) -> int:
        """How far past the range's end to fetch with it. A long range spends a few bytes to save a second request."""
        sample, length = self._layout.sample_bytes, self._end - self._start
        if not self._layout.ends_with_largest:
            return min(2 * sample, length // _SPARE_PART) if length > _SPARE_PART * sample else 0
        return max(min(sample * 3 // 4, length // 5), min(3 * sample, length // _SPARE_PART))

    def _walked(self) -> Iterator[Member]:
        """The members from a little before the range."""
        offset = self._mark_before(self._start)
        self._expect(self._start if self._file else offset, self._end + (0 if self._file else self._beyond()))
        return self._members(offset)

    def _mark_before(self, position: int) -> int:
        """The offset of one of the shard's own headers, a little before `position`."""
        offsets, gap = self._profile.marks.offsets, max(_TRUST_BYTES, self._profile.size // _MOST_MARKS)
        if position > offsets[-1] + gap:
            self._bytes = self._held(MB)
            self._expect(0, 0)
            with self._profile.marks.lock:
                for offset in (member.offset for member in self._members(offsets[-1])):
                    if offset >= offsets[-1] + gap:
                        offsets.append(offset)
                    if offset >= position:
                        break
        return offsets[bisect(offsets, position) - 1]

    def _entered(self) -> Iterator[Member] | None:
        """The range's members, or None if the header that a search finds is in doubt."""
        layout, start, end = self._layout, self._start, self._end
        # If the anchor's sample is large and still to come, a short range spends a request or two to jump over it.
        jumps = not self._file and layout.ends_with_largest and end - start < 10 * layout.sample_bytes
        beyond = self._beyond()
        self._expect(0, 0 if jumps else end + beyond)
        with suppress(ShardError):
            if (found := self._search(start, end, (end - start) // 16 - layout.ahead if jumps else 0)) is None:
                return iter(())  # Both ends have the same anchor.
            self._bytes.read(found, layout.ahead - 2 * BLOCK if jumps and layout.members > 1 else BLOCK)
            self._expect(0, end + beyond)
            if (seen := self._trusted_members(found, start)) and not self._lies_in_member(found, seen):
                self._expect(0, end + beyond)
                return iter(list(self._loaded(self._owned(self._members(found, joined=False)))))
        return None

    def _search(self, position: int, end: int, step: int = 0) -> int | None:
        """The first header from a little before `position`."""
        size = self._profile.size
        # The end of a tar that is the last member looks like the shard's own end, so there it looks further back.
        base = max(0, min(position - _LOOK_BACK_BYTES, size - _TRUST_BYTES * 3 // 2)) // BLOCK * BLOCK
        first, step = base, max(step // BLOCK * BLOCK, _SEARCH_BYTES if self._file else PROBE_BYTES)
        while base < end:
            if isinstance(self._bytes, HeldBytes) and self._bytes.expected.stop < base + step:
                self._expect(0, base + step)
            # A remote search takes what is at hand before it asks for more.
            data = self._bytes.read(base, step if self._file else BLOCK)
            if (place := find_header(data)) is not None:
                return self._with_long_header(base + place, first)
            base += max(BLOCK, len(data) // BLOCK * BLOCK)
        return None

    def _with_long_header(self, found: int, searched_from: int) -> int:
        """Where the member begins whose header a search has found, if the search began inside its PAX records."""
        base = max(0, found - _LONG_HEADER_BYTES)
        if base < searched_from < found and self._bytes.fetch((found - BLOCK, BLOCK)).rstrip(b"\0").endswith(b"\n"):
            place = find_extended_header(self._bytes.fetch((base, found - base)))
            return found if place is None else base + place
        return found

    def _trusted_members(self, found: int, position: int) -> list[Member]:
        """The first few from `found`, or none if their headers are in doubt.

        It does not depend on where the range ends, so the range before can foresee the answer.
        """
        is_familiar, enough = False, _TRUST_LOCAL_MEMBERS if self._file else _TRUST_MEMBERS
        seen: list[Member] = []
        with suppress(ShardError):
            for count, member in enumerate(self._members(found, joined=False), 1):
                seen.append(member)
                name, offset, start = member.name, member.offset, member.start
                if not is_familiar:
                    header = self._bytes.fetch((start - BLOCK, BLOCK))
                    may_be_cut = start - BLOCK == found >= position and (header[99] or b"?" in header[:100])
                    if may_be_cut or count > PROBED_MEMBERS:
                        return []
                    is_familiar = header[STYLE] == self._layout.style and extension_of(name) in self._layout.extensions
                if is_familiar and count >= enough and offset > found + _TRUST_BYTES:
                    break
            return seen if is_familiar else []
        return []

    def _lies_in_member(self, found: int, seen: list[Member]) -> bool:
        """Samples that are unlike the shard's first are held against a walk. `ShardError` leaves them in doubt."""
        traits, usual = self._traits, self._profile.usual
        if not traits.lacking(usual, list(outlines(seen))):
            return False
        run = list(islice(outlines(self._members(found, joined=False)), _COMPARED_SAMPLES))
        self._expect(0, 0)
        with traits.lock, suppress(ShardError):  # Past a damaged header, a search is all there is.
            if traits.lacking(usual, run) and not self._profile.holds_tars:
                traits.learn(usual, islice(outlines(self._members(0)), _COMPARED_SAMPLES))
            if (lacking := traits.lacking(usual, run)) and not self._profile.holds_tars:
                start = seen[0].start
                own = (member.start for member in self._members(self._mark_before(found)))
                if next((each for each in own if each >= start), None) == start:
                    traits.telling -= lacking
                else:
                    self._profile.holds_tars = True
        return self._profile.holds_tars

    def _owned(self, members: Iterator[Member]) -> Iterator[Member]:
        """Those between the two cuts."""
        start, end = self._start + BLOCK, self._end + BLOCK  # For the offsets of data, which follows its header.
        first_key = last_key = last = None  # The keys of the two anchors, and the second anchor.
        for member in () if self._owns else members:
            if member.start >= start and (key := key_of(member.name)):
                first_key = first_key or key
                if key != first_key:
                    self._owns, members = True, chain([member], members)
                    break
                if member.start >= end:  # Both ends cut at the same place.
                    last = member
                    break
        for member in members if self._owns else ():
            if member.start >= end and (key := key_of(member.name)):
                last, last_key = last or member, last_key or key
                if key != last_key:
                    break
            yield member
        if self._profile.walked_bytes < self._end < self._profile.size:
            self._check_next_entry(last)

    def _check_next_entry(self, anchor: Member | None) -> None:
        end, theirs = self._end, None
        if (found := self._search(end, self._profile.size)) is not None:
            with suppress(ShardError):
                members = self._members(found, joined=False)
                theirs = next((each for each in members if each.start - BLOCK >= end and key_of(each.name)), None)
        agrees = (theirs and (theirs.name, theirs.start)) == (anchor and (anchor.name, anchor.start))
        if not agrees and (found is None or self._trusted_members(found, end)):
            is_same_member = theirs and anchor and theirs.start == anchor.start
            what = "has a very long PAX header" if is_same_member else "holds a tar that looks like the shard itself"
            raise ConfigError(
                f"a member near byte {end:,} {what}, so the shard cannot be read in blocks. Set shuffle: shards."
            )
