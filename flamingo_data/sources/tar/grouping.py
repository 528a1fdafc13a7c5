"""Groups a tar's members into records, by webdataset's rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from flamingo_data.errors import ShardError
from flamingo_data.sources.records import Origin, Record
from flamingo_data.sources.tar.members import Member

_METADATA_PATH = re.compile(r"__[^/]*__($|/)|(.*/)?__MACOSX/")
_DESKTOP_FILES = ("Thumbs.db", "desktop.ini")
_REMEMBERED_KEYS = 20_000
_MOST_MEMBERS = 10_000


def split_name(path: str) -> tuple[str, str] | None:
    """A member's key and suffix, or None if it is part of no sample."""
    name_start = path.rfind("/") + 1
    dot = path.find(".", name_start)
    if dot <= name_start or path.endswith(_DESKTOP_FILES) or ("__" in path and _METADATA_PATH.match(path)):
        return None
    return path[:dot], path[dot + 1 :].lower()


def key_of(path: str) -> str | None:
    key, _ = split_name(path) or (None, None)
    return key


def group_members(members: Iterable[Member], origin: Origin | None) -> Iterator[Record]:
    """Adjacent members with one key form a record. A repeated suffix starts a new one."""
    record: Record | None = None
    suffixes: list[str] = []
    order = _OrderCheck()
    try:
        for path, offset, _, size, content in members:
            if not (parts := split_name(path)):
                continue
            key, suffix = parts
            if record is None or key != record.key or suffix in suffixes:
                if record:
                    order.see(record.key, suffixes)
                    yield record
                record, suffixes = Record(key, offset, {}, 0, None, origin), []
            suffixes.append(suffix)
            if isinstance(content, (tuple, bytes)):
                record.members[suffix] = content
                record.size += size
            elif content:
                record.problem = content
            if len(suffixes) > _MOST_MEMBERS:
                raise ShardError("damaged", f"over {_MOST_MEMBERS:,} members share the key {key}; rename them")
    except ShardError:
        if record:
            yield record
        raise
    if record is None:
        raise ShardError("empty", "it holds no samples, which are members named KEY.SUFFIX")
    order.see(record.key, suffixes)
    yield record
    order.raise_if_scattered()


class _OrderCheck:
    """Notices a sample whose members lie apart, as `tar` leaves them when it packs an unsorted folder."""

    def __init__(self) -> None:
        self._suffixes_by_key: dict[str, list[str]] = {}
        self._scattered_key: str | None = None

    def see(self, key: str, suffixes: list[str]) -> None:
        earlier = self._suffixes_by_key.get(key)
        if earlier and set(earlier).isdisjoint(suffixes):
            self._scattered_key = key
        elif len(self._suffixes_by_key) < _REMEMBERED_KEYS:
            self._suffixes_by_key[key] = suffixes

    def raise_if_scattered(self) -> None:
        if self._scattered_key is not None:
            raise ShardError(
                "unsorted",
                f"the members of sample {self._scattered_key} are not adjacent; repack it with 'tar --sort=name'",
            )
