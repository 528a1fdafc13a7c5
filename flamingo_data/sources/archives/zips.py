"""Reads a zip's directory as a stream, and a member with one request.

`zipfile` holds the whole directory as objects, takes nearly three times as long to list it,
and reads a member in three steps.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

from flamingo_data.common.limits import MB
from flamingo_data.errors import BadSample, ShardError
from flamingo_data.sources.archives.places import (
    DEFLATED_IN_ZIP,
    PLACE,
    STORED_IN_ZIP,
    UNSUPPORTED,
    Listed,
    MemberPlace,
)
from flamingo_data.stores.streams import ByteSource

ZIP_MAGIC = b"PK\x03\x04"

_ENTRY_MAGIC, _END_MAGIC, _END64_MAGIC, _LOCATOR_MAGIC = b"PK\x01\x02", b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"
_HEADER = struct.Struct("<4s22xHH")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH6xHI")
_END = struct.Struct("<4xH6xII2x")
_END64 = struct.Struct("<4s12xI20xQQ")
_LOCATOR_BYTES, _LONGEST_COMMENT_BYTES = 20, 0xFFFF
_IS_IN_EXTRA = 0xFFFFFFFF
_STORAGES = {0: STORED_IN_ZIP, 8: DEFLATED_IN_ZIP}
_ENCRYPTED, _FILE_TYPE, _LINK = 1, 0o170000, 0o120000
_READ_BYTES = 4 * MB
# Only a member's own header tells its length, so this much more is fetched with the data.
_USUAL_MOST_HEADER_BYTES = 1024


def list_zip(source: ByteSource, size: int, archive: int) -> Iterator[Listed]:
    """The files in the directory. Damage raises `ShardError`."""
    directory, shift = _directory(source, size)
    rest, unpack, pack = b"", _ENTRY.unpack_from, PLACE.pack
    for offset in directory[::_READ_BYTES]:
        data, at, names, places = rest + source.read(offset, min(_READ_BYTES, directory.stop - offset)), 0, [], []
        while (name_at := at + _ENTRY.size) <= len(data):
            magic, flags, method, crc, stored, whole, name_bytes, extra_bytes, comment_bytes, mode, start = unpack(
                data, at
            )
            if magic != _ENTRY_MAGIC:
                raise _damaged("its directory is corrupt")
            extra_at = name_at + name_bytes
            if (end := extra_at + extra_bytes + comment_bytes) > len(data):
                break
            if _IS_IN_EXTRA in (whole, stored, start):
                whole, stored, start = _widened(data[extra_at : extra_at + extra_bytes], whole, stored, start)
            if not (name := data[name_at:extra_at]).endswith((b"/", b"\\")):
                if start + shift + stored > directory.start:
                    raise _damaged("its directory is corrupt")
                is_plain = not flags & _ENCRYPTED and mode & _FILE_TYPE != _LINK
                storage = _STORAGES.get(method, UNSUPPORTED) if is_plain else UNSUPPORTED
                names.append(name)
                places.append(pack(archive, storage, crc, start + shift, stored, whole))
            at = end
        rest = data[at:]
        yield Listed(names, b"".join(places), min(1, (offset + _READ_BYTES - directory.start) / len(directory)))
    if rest or source.failure:
        raise source.failure or _damaged("its directory is cut short")


def read_member(source: ByteSource, place: MemberPlace, name: str) -> bytes:
    fetched = source.read(place.start, _USUAL_MOST_HEADER_BYTES + place.stored_bytes)
    start = _header_bytes(fetched, name)
    if (end := start + place.stored_bytes) > len(fetched):
        fetched += source.read(place.start + len(fetched), end - len(fetched))
    data = fetched[start:end]
    if place.storage == DEFLATED_IN_ZIP:
        try:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, place.size + 1)
        except zlib.error:
            raise _corrupt(name) from None
    if len(data) != place.size or zlib.crc32(data) != place.crc:
        raise _corrupt(name)
    return data


def data_start(source: ByteSource, place: MemberPlace, name: str) -> int:
    return place.start + _header_bytes(source.read(place.start, _HEADER.size), name)


def _header_bytes(data: bytes, name: str) -> int:
    if len(data) < _HEADER.size or not data.startswith(ZIP_MAGIC):
        raise _corrupt(name)
    _, name_bytes, extra_bytes = _HEADER.unpack_from(data)
    return _HEADER.size + name_bytes + extra_bytes


def _directory(source: ByteSource, size: int) -> tuple[range, int]:
    """Its bytes, and how many were put before the zip, by which all of its offsets are off."""
    base = max(0, size - _LONGEST_COMMENT_BYTES - _END.size - _LOCATOR_BYTES - _END64.size)
    tail = source.read(base, size - base)
    if (at := tail.rfind(_END_MAGIC, 0, max(0, len(tail) - _END.size + len(_END_MAGIC)))) < 0:
        raise _damaged("it is no zip file, or is cut short")
    part, length, start = _END.unpack_from(tail, at)
    if at >= _LOCATOR_BYTES + _END64.size and tail.startswith(_LOCATOR_MAGIC, at - _LOCATOR_BYTES):
        at -= _LOCATOR_BYTES + _END64.size
        magic, part, length, start = _END64.unpack_from(tail, at)
        if magic != _END64_MAGIC:
            raise _damaged("its directory is corrupt")
    if part:
        raise ShardError("damaged", "it is one part of a split zip; join them with 'zip -s 0 NAME.zip --out ALL.zip'")
    if start + length > base + at:
        raise _damaged("its start is missing")
    return range(base + at - length, base + at), base + at - length - start


def _widened(extra: bytes, *numbers: int) -> list[int]:
    """Those of the numbers that need more than 32 bits stand in the extra field with the tag 1, in their order."""
    try:
        while not extra.startswith(b"\1\0"):
            [length] = struct.unpack_from("<2xH", extra)
            extra = extra[4 + length :]
        wide = iter(struct.unpack_from(f"<4x{numbers.count(_IS_IN_EXTRA)}Q", extra))
    except struct.error:
        raise _damaged("its directory is corrupt") from None
    return [next(wide) if number == _IS_IN_EXTRA else number for number in numbers]


def _damaged(what: str) -> ShardError:
    return ShardError("damaged", f"{what}; copy it again")


def _corrupt(name: str) -> BadSample:
    return BadSample("corrupt_member", f"{name[:500]!r} is damaged in its zip; copy that again")
