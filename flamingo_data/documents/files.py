"""Finds a record's images and videos: among its members, or where its fields and parts name them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

from flamingo_data.common.media_types import IMAGE, IMAGE_SUFFIXES, VIDEO, VIDEO_SUFFIXES, kind_of_suffix
from flamingo_data.documents.record import TrackedRecord, unpacked
from flamingo_data.documents.vocabulary import FILE_KEYS
from flamingo_data.sources.payloads import Payload, payload_suffix
from flamingo_data.sources.records import StoredFile

_SUFFIXES = {IMAGE: IMAGE_SUFFIXES, VIDEO: VIDEO_SUFFIXES}
_NUMBERED = {kind: re.compile(rf"([0-9]{{1,9}})\.(?:{'|'.join(each)})") for kind, each in _SUFFIXES.items()}
_FIELD = {
    kind: re.compile(rf"(?:{words})s?(?:_?(?:file|path|filename|base64|list)s?)?(?:_?([0-9]{{1,4}}))?")
    for kind, words in ((IMAGE, "image|img|picture|photo"), (VIDEO, "video"))
}
_LONGEST_PATH = 4096


class File(NamedTuple):
    #: A member's suffix, or a path as the record has it.
    name: str
    read: Callable[[], bytes]
    stored: StoredFile | None = None
    #: Of a video that is a list of images.
    frames: Sequence[File] = ()


class NamedFile(NamedTuple):
    field: str
    #: A path, a member's suffix, base64, or an object that holds one of these.
    value: Any
    #: What a numbered placeholder calls it, if the field says: 2 for `image_2`, or the key of a mapping.
    label: int | str | None = None


def member_file(record: TrackedRecord, suffix: str) -> File:
    return File(suffix, partial(record.sample.__getitem__, suffix), StoredFile(record.sample.stored_members(), suffix))


def media_members(record: TrackedRecord, kind: str) -> list[str]:
    """Those of `KEY.0.jpg`, `KEY.1.png`, ... by number; without any, that of a plain `KEY.jpg`."""
    numbered = sorted((int(match[1]), each) for each in record.members if (match := _NUMBERED[kind].fullmatch(each)))
    return [suffix for _, suffix in numbered] or [each for each in _SUFFIXES[kind] if each in record.members][:1]


def named_files(record: TrackedRecord, kind: str) -> list[NamedFile]:
    """What the first field such as `images` or `img_path` lists, or else all such as `image_1` and `image_2`."""
    matches = [match for name in record.fields.values if (match := _FIELD[kind].fullmatch(name))]
    found = {match[0]: list(_listed(match[0], record.fields.peek(match[0]))) for match in matches}
    plain = sorted((match[0] for match in matches if match[1] is None and found[match[0]]), key=len)
    numbered = sorted((int(match[1]), match[0]) for match in matches if match[1] is not None)
    if plain:
        return found[plain[0]]
    return [each._replace(label=number) for number, name in numbered for each in found[name]]


def _listed(field: str, value: Any) -> Iterator[NamedFile]:
    value = unpacked(value)
    if isinstance(value, dict) and value.keys().isdisjoint(FILE_KEYS):
        yield from (NamedFile(field, item, label) for label, item in value.items() if item)
    elif isinstance(value, (str, list, dict)):
        yield from (NamedFile(field, item) for item in (value if isinstance(value, list) else [value]) if item)


def reference_of(value: Any) -> Any:
    """The path, the URL or the base64 in an object such as `{url: ...}`."""
    return next(filter(None, map(value.get, FILE_KEYS)), None) if isinstance(value, dict) else value


def locate(record: TrackedRecord, value: Any) -> File | None:
    """The member or the file that a value names, or holds in base64. URLs are never fetched."""
    if not isinstance(text := reference_of(value), str):
        return None
    if text.lower() in record.members and kind_of_suffix(text):
        return member_file(record, text.lower())
    if payload_suffix(text) and (payload := Payload.of(text)):
        return File("base64", payload.decode)
    members = record.sample.stored_members()
    if len(text) > _LONGEST_PATH or (address := members.address_of(text.removeprefix("file://"))) is None:
        return None
    for suffix in record.members:
        if members.stored[suffix] == address:
            return member_file(record, suffix)
    alone = members.changed({**dict.fromkeys(members), "file": address})
    return File(text, partial(alone.__getitem__, "file"), StoredFile(alone, "file"))
