"""A tar reader that can start at any member: ustar, GNU and PAX, and archives joined with `cat`.

`tarfile` takes about ten times as long for each member, and that time is spent under the GIL.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple, Union
from zlib import adler32

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import BadSample, ShardError
from flamingo_data.stores.streams import ByteSource

BLOCK = 512
#: A member's bytes, their offset and size in a local file, the reason they are unusable, or None for a device.
Content = Union[bytes, tuple[int, int], BadSample, None]


class Member(NamedTuple):
    """One file in a tar."""

    name: str
    #: Of its first header.
    offset: int
    #: Of its data.
    start: int
    size: int
    content: Content


# For the inner loop, where `Member(...)` would cost a call of Python's.
_new_member = partial(tuple.__new__, Member)
_HEADER = struct.Struct("100s24x12s12x8sc100x6s82x155s")
_ZERO_BLOCK = bytes(BLOCK)
_REGULAR = (b"0", b"\0", b"7")
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
_LINKS = (b"1", b"2")
_NO_FILE = (b"5", b"D", b"V")  # A folder, its listing in an incremental archive, a volume label.
_SPARSE = b"S"
_LONG_NAME = b"L"
_EXTENDED = (b"x", b"X", _LONG_NAME, b"K", b"g")
_MEANINGFUL_PAX = re.compile(rb"path=|size=")
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")
# Enough for the headers of a caption, its metadata and the next image in one read.
_LOCAL_READ_BYTES = 8 * 1024
# A caption that came with the headers is kept, which spares a read of its own.
_MOST_KEPT_BYTES = 256
_STREAM_READ_BYTES = 64 * 1024
# Well above the padding of any blocking factor in use.
_MOST_ZERO_BYTES = 4 * MB
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file; repack it as a tar",
    b"\xfd7zXZ": "xz data; read it with 'pipe:xz -dc NAME'",
    b"BZh": "bzip2 data; read it with 'pipe:bzip2 -dc NAME'",
    b"PAR1": "a Parquet file; end its name with .parquet",
    b"version https://git-lfs": "a Git LFS pointer; run 'git lfs pull'",
    b"<": "an HTML or XML page, probably a failed download; fetch it again",
}


def read_members(
    source: ByteSource,
    head: bytes,
    offset: int,
    limits: Limits,
    *,
    file_size: int = 0,
    read_bytes: int | None = None,
    joined: bool = True,
) -> Iterator[Member]:
    """Yield each file. Given `file_size`, no data is fetched. Unless `joined`, a second archive is a fault.

    `head` is the first block of `source`, which is already read. A fault raises `ShardError`.
    """
    least_bytes = (_LOCAL_READ_BYTES if file_size else _STREAM_READ_BYTES) if read_bytes is None else read_bytes
    buffer, base = head, 0
    member_offset, zeros = offset, 0
    extended: dict[bytes, bytes] = {}
    # Python's tarfile puts the same PAX header before every member, only to give its time. It is parsed once.
    idle_header, idle_size = b"", 0
    unpack, is_meaningful, most_bytes = _HEADER.unpack_from, _MEANINGFUL_PAX.search, limits.member_bytes

    def take(start: int, size: int) -> bytes:
        nonlocal buffer, base
        data = buffer[start - base : start - base + size]
        if len(data) == size:
            return data
        start += len(data)
        padded = size - len(data) + -size % BLOCK
        base, buffer = start, source.read(start, max(padded, least_bytes))
        return data + buffer[: size - len(data)]

    while True:
        # Most members are plain files whose headers are at hand. This much is all that they need.
        while not (zeros or extended) and 0 <= (at := offset - base) <= len(buffer) - BLOCK:
            if idle_size and buffer.startswith(idle_header, at):
                if at + 3 * BLOCK > len(buffer) or is_meaningful(buffer, at + BLOCK, at + BLOCK + idle_size):
                    break
                at += 2 * BLOCK
            name, size_field, checksum_field, kind, _, prefix = unpack(buffer, at)
            start, size = base + at + BLOCK, _number(size_field)
            if (
                kind != b"0"
                or prefix[0]
                or not 0 <= size <= most_bytes
                or start + size + BLOCK > (file_size or base + len(buffer))
                or adler32(buffer[at : at + BLOCK]) & 0xFFFF != _adler_for(checksum_field)
            ):
                break
            is_at_hand = not file_size or (size <= _MOST_KEPT_BYTES and at + BLOCK + size <= len(buffer))
            plain = buffer[at + BLOCK : at + BLOCK + size] if is_at_hand else (start, size)
            path = name.partition(b"\0")[0].decode("utf-8", "backslashreplace")
            yield _new_member((path, member_offset, start, size, plain))
            offset = member_offset = start + size + -size % BLOCK
            if file_size and offset - base > len(buffer) - 3 * BLOCK and least_bytes:
                base, buffer = offset, source.read(offset, least_bytes)

        header = buffer[offset - base : offset - base + BLOCK]
        if len(header) < BLOCK and len(header := take(offset, BLOCK)) < BLOCK:
            break
        if header == _ZERO_BLOCK:
            offset = member_offset = offset + BLOCK
            zeros += BLOCK
            if zeros > _MOST_ZERO_BYTES:
                raise ShardError("damaged", "it runs into zeros, as an unfinished download does; copy it again")
            continue
        if zeros and not joined:
            raise _not_a_header(header, offset)
        if header == idle_header and not is_meaningful(take(offset + BLOCK, idle_size)):
            offset, zeros = offset + 2 * BLOCK, 0
            continue
        name, size_field, checksum_field, kind, magic, prefix = unpack(header)
        size = _number(size_field)
        if size < 0 or not _checksum_matches(header, checksum_field):
            raise _not_a_header(header, offset)
        start, zeros = offset + BLOCK, 0

        if kind in _EXTENDED:
            if size > limits.header_bytes:
                raise ShardError("damaged", limits.exceeded("header_bytes", f"a tar header has {size:,} bytes"))
            data = take(start, size)
            if kind == _LONG_NAME:
                extended[b"path"] = data.partition(b"\0")[0]
            elif kind != b"g" and is_meaningful(data):
                extended.update(_pax_fields(data, offset))
            elif kind == b"x" and 0 < size <= BLOCK:
                idle_header, idle_size = header, size
            offset = start + size + -size % BLOCK
            continue

        if kind == _SPARSE:  # A long map of holes goes on in blocks that the size leaves out.
            goes_on = header[482]
            while goes_on:
                goes_on, start = any(take(start, BLOCK)[504:505]), start + BLOCK
        name = name.partition(b"\0")[0]
        if prefix[0] and magic == b"ustar\0":
            name = prefix.partition(b"\0")[0] + b"/" + name
        if extended:
            name, size = extended.get(b"path", name), int(extended.get(b"size", size))
            if b"sparse" in extended:
                name, kind = extended.get(b"GNU.sparse.name", name), _SPARSE
            extended = {}

        content: Content = None
        if kind in _WITHOUT_DATA:
            size, content = 0, _link_member() if kind in _LINKS else None
        elif file_size and start + size > file_size:
            content = _cut_member()
        elif size > most_bytes:
            content = BadSample("member_too_large", limits.exceeded("member_bytes", f"a member has {size:,} bytes"))
        elif kind not in _REGULAR:
            content = BadSample("unsupported_member", "a member is no plain file; pack it without --sparse")
        elif file_size:
            content = start, size
        elif len(content := take(start, size)) < size:
            content = _cut_member()

        if kind not in _NO_FILE:
            yield Member(name.decode(errors="backslashreplace"), member_offset, start, size, content)
        offset = member_offset = start + size + -size % BLOCK
        if file_size and offset > file_size:
            break

    if source.failure:
        raise source.failure
    if not head:
        raise ShardError("empty", "it has zero bytes; write or copy it again")
    if len(head) < BLOCK:
        raise _not_a_header(head, 0)
    if not zeros:
        raise ShardError("damaged", "it is cut short, with no end-of-archive marker; copy it again")


def is_header(block: bytes) -> bool:
    return len(block) == BLOCK and _number(block[124:136]) >= 0 and _checksum_matches(block, block[148:156])


def _link_member() -> BadSample:
    """Its sample is skipped whole: without that member it could pass for another, such as a chat with no image."""
    return BadSample("unsupported_member", "a member is a link; pack it with 'tar --dereference --hard-dereference'")


def _cut_member() -> BadSample:
    return BadSample("truncated_sample", "the shard is cut short inside this sample")


def _number(field: bytes) -> int:
    """A header's number, or -1 if it is none."""
    try:
        return int(field.rstrip(b"\0 ") or b"0", 8)
    except ValueError:
        if field[0] == 0x80:  # GNU's base 256, for sizes from 8 GB.
            return int.from_bytes(field[1:], "big")
        digits = field.partition(b"\0")[0]
        return _number(digits) if digits and digits != field else -1


@lru_cache(4096)
def _adler_for(field: bytes) -> int:
    """The low half of Adler-32 is one plus the sum of the bytes, modulo 65521, at a tenth of the cost of `sum`."""
    return (1 + _number(field) + sum(field) - 256) % 65521  # In the checksum, its own field counts as eight spaces.


def _checksum_matches(header: bytes, field: bytes) -> bool:
    if adler32(header) & 0xFFFF == _adler_for(field):
        return True
    return _number(field) == 256 + sum(struct.unpack("148b8x356b", header))  # Some old tars sum signed bytes.


def _pax_fields(data: bytes, offset: int) -> dict[bytes, bytes]:
    fields, position = {}, 0
    while record := _PAX_RECORD.match(data, position):
        end = position + int(record[1])
        key, value = record[2], data[record.end() : end - 1]
        if end <= record.end() or (key == b"size" and not (value.isdigit() and len(value) < 19)):
            raise ShardError("damaged", f"the PAX header at byte {offset:,} is corrupt; copy the shard again")
        if key.startswith(b"GNU.sparse."):
            fields[b"sparse"] = value
        if key in (b"path", b"size", b"GNU.sparse.name"):
            fields[key] = value
        position = end
    return fields


def _not_a_header(block: bytes, offset: int) -> ShardError:
    if offset:
        return ShardError("damaged", f"there is no valid tar header at byte {offset:,}; copy the shard again")
    known = (what for magic, what in _OTHER_FORMATS.items() if block.lstrip().startswith(magic))
    return ShardError("damaged", f"it is {next(known, 'not a tar archive, or is cut short in its first header')}")
