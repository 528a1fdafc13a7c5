"""Groups a tar's members into raw samples, by webdataset's rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from flamingo_data.errors import ShardError, Skip
from flamingo_data.sources.tar import Content
from flamingo_data.stores.local import Extent

_METADATA_PATH = re.compile(r"__[^/]*__($|/)|(.*/)?__MACOSX/")
_DESKTOP_FILES = ("Thumbs.db", "desktop.ini")
_REMEMBERED_KEYS = 20_000
_MOST_MEMBERS = 10_000


@dataclass
class Record:
    """One raw sample. Reading its shard from `offset` yields it first."""

    key: str
    offset: int
    members: dict[str, bytes | Extent] = field(default_factory=dict)
    size: int = 0
    #: Set if the sample is known to be unusable before a task sees it.
    problem: Skip | None = None

    def read(self) -> dict[str, bytes]:
        return {suffix: data if isinstance(data, bytes) else data.read() for suffix, data in self.members.items()}


def group_members(members: Iterable[tuple[str, int, Content]]) -> Iterator[Record]:
    """Adjacent members with one key form a record. A repeated suffix starts a new one."""
    record: Record | None = None
    suffixes: list[str] = []
    order = _OrderCheck()
    try:
        for path, offset, content in members:
            name_start = path.rfind("/") + 1
            dot = path.find(".", name_start)
            if dot <= name_start or path.endswith(_DESKTOP_FILES) or ("__" in path and _METADATA_PATH.match(path)):
                continue
            key, suffix = path[:dot], path[dot + 1 :].lower()
            if record is None or key != record.key or suffix in suffixes:
                if record:
                    order.see(record.key, suffixes)
                    yield record
                record, suffixes = Record(key, offset), []
            suffixes.append(suffix)
            if isinstance(content, bytes):
                record.members[suffix] = content
                record.size += len(content)
            elif isinstance(content, Extent):
                record.members[suffix] = content
                record.size += content.size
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
