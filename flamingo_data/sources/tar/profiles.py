"""What a tar's first members show about it, and the buffer through which a remote one is read in parts."""

from __future__ import annotations

import re
import threading
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ShardError
from flamingo_data.sources.tar.grouping import split_name
from flamingo_data.sources.tar.members import BLOCK, is_header, read_members
from flamingo_data.sources.tar.traits import Outline
from flamingo_data.stores.streams import ByteSource, ObjectFacts

PROBE_BYTES = 8 * 1024
PROBED_MEMBERS = 16
#: A header's magic, version and owner.
STYLE = slice(257, 297)

_MOST_AHEAD_BYTES = 32 * 1024
_MOST_FETCHED_BYTES = 16 * MB
_CHECKSUM_DIGIT = re.compile(rb"[0-7 ]")


class TarLayout(NamedTuple):
    """How a shard's first sample is stored."""

    #: None if a search for headers cannot be trusted.
    style: bytes | None = None
    extensions: tuple[str, ...] = ()
    sample_bytes: int = BLOCK
    members: int = 1
    ends_with_largest: bool = False
    #: Reaches from the end of a sample's largest member past the next one's name.
    ahead: int = 3 * BLOCK


class Marks:
    """Offsets of headers that are known to be the shard's own, in order. One thread at a time adds to them."""

    def __init__(self) -> None:
        self.offsets, self.lock = array("Q", [0]), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Marks, ()


@dataclass
class TarProfile:
    size: int
    head: bytes
    facts: ObjectFacts
    layout: TarLayout
    #: A range that starts up to here is reached by walking.
    walked_bytes: int
    #: Its first sample.
    usual: Outline
    marks: Marks = field(default_factory=Marks)
    #: Set once a search has landed inside a member. Every later range walks.
    holds_tars: bool = False


class HeldBytes(ByteSource):
    """Keeps the last `room` bytes that it fetched, so that none is fetched twice. Each request goes `ahead`."""

    def __init__(self, source: ByteSource, size: int, *, ahead: int, room: int, head: bytes = b"") -> None:
        self._source, self._size, self._ahead, self._room = source, size, ahead, room
        self._chunks, self._held = [(0, head)], len(head)
        #: A request that starts in here goes on to its end.
        self.expected = range(0)

    def read(self, offset: int, size: int) -> bytes:
        """With a little more, if that is at hand, since the next headers are likely to be there."""
        for base, chunk in self._chunks:
            if base <= offset <= base + len(chunk) - size:
                return chunk[offset - base : offset - base + max(size, PROBE_BYTES)]
        return self.fetch((offset, size))

    def fetch(self, address: tuple[int, int]) -> bytes:
        offset, size = address
        base, chunk = self._chunks[0]
        if base <= offset <= base + len(chunk) - size:
            return chunk[offset - base : offset - base + size]
        pieces, end = [], min(offset + size, self._size)
        while offset < end:
            for base, chunk in self._chunks:
                if base <= offset < base + len(chunk):
                    break
            else:
                base, chunk = offset, self._request(offset, end)
            pieces.append(chunk[offset - base : end - base])
            offset = base + len(chunk) if chunk else end
        return b"".join(pieces)

    def _request(self, offset: int, end: int) -> bytes:
        if offset in self.expected:
            end = max(end, min(self.expected.stop, offset + _MOST_FETCHED_BYTES))
        end = min(end + self._ahead, self._size, *(base for base, _ in self._chunks if base > offset))
        chunk = self._source.read(offset, end - offset)
        if self._source.failure:
            raise self._source.failure
        while self._held > self._room:
            _, oldest = self._chunks.pop()
            self._held -= len(oldest)
        self._chunks.insert(0, (offset, chunk))
        self._held += len(chunk)
        return chunk


def learn_layout(
    source: ByteSource, size: int, head: bytes, limits: Limits, usual: TarLayout | None
) -> tuple[TarLayout, str]:
    """With the first key. If `head`, the shard's start, is as is `usual` among its neighbours, no more is fetched."""
    held = HeldBytes(source, size, ahead=PROBE_BYTES, room=MB, head=head)
    style, first_key, sizes = None, "", dict[str, int]()
    begin = end = next_start = 0
    with suppress(ShardError):  # The range that holds the fault reports it.
        members = read_members(held, head[:BLOCK], 0, limits, file_size=size, read_bytes=0)
        for name, offset, start, length, _ in islice(members, PROBED_MEMBERS):
            header = held.fetch((start - BLOCK, BLOCK))
            if is_header(held.fetch((start, min(length, BLOCK)))) or find_header(header) is None:
                return TarLayout(), ""
            if not (parts := split_name(name)):
                continue
            key, suffix = parts
            if sizes and (key != first_key or suffix in sizes):
                next_start = start
                break
            if not sizes:
                style, first_key, begin = header[STYLE], key, offset
            sizes[suffix], end = length, start + length
            if usual and end > len(head) and style == usual.style and extension_of(name) in usual.extensions:
                return usual, first_key
    largest = max(sizes.values(), default=0)
    layout = TarLayout(
        style,
        tuple(map(extension_of, sizes)),
        max(end - begin, BLOCK),
        max(len(sizes), 1),
        ends_with_largest=[*sizes.values()][-1:] == [largest],
        ahead=min(max(next_start, end) - begin - largest + BLOCK, _MOST_AHEAD_BYTES),
    )
    return layout, first_key


def extension_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def find_extended_header(data: bytes) -> int | None:
    """The place of the PAX header whose records fill the rest of `data`."""
    for place in range(len(data) - 2 * BLOCK, -1, -BLOCK):
        if is_header(header := data[place : place + BLOCK]):
            return place if header[156:157] in (b"x", b"X") else None
    return None


def find_header(data: bytes) -> int | None:
    """The place of the first block that could be one."""
    places = (digit.start() * BLOCK for digit in _CHECKSUM_DIGIT.finditer(data[151::BLOCK]))
    return next((place for place in places if is_header(data[place : place + BLOCK])), None)
