"""Looks at a source's first rows, so that a wrong `media_root` is an error at the start and not a run of skips."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from flamingo_data.common.limits import MB, Limits
from flamingo_data.common.media_types import kind_of_suffix
from flamingo_data.errors import BadSample, ConfigError, ShardError
from flamingo_data.sources.archives.members import AmbiguousPathError, Archives, MemberPath
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.manifest import LocalPath
from flamingo_data.sources.media_root import OutsidePath, common_folder
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.json_reader import parse
from flamingo_data.sources.source import Source
from flamingo_data.stores.locations import PIPE, beside, label_of
from flamingo_data.stores.streams import ReadContext

T = TypeVar("T")

_FIRST_ROWS, _FIRST_BYTES = 32, MB // 16
# So many paths of a later shard, all outside, are no accident.
_LEAST_PATHS = 8
# The search all over a source, which only a run with something amiss pays for.
_SEARCHED_SHARDS, _SEARCHED_PARTS, _SEARCHED_ROWS = 16, 8, 256
# In a store, each is a request of every rank.
_FILES_TRIED, _FILES_TRIED_BEFORE_REFUSING = 16, 128
_IMG_TAG = re.compile(r"<img>([^<>\n]+)</img>")
_LONGEST_PATH = 1024


class _RowFile(NamedTuple):
    """An image, a video or a folder of frames that a row names."""

    origin: LooseFiles
    address: str | OutsidePath

    def exists(self) -> bool:
        address = self.address
        return self.origin.has(address) or (isinstance(address, str) and bool(self.origin.files_in(address)))

    @property
    def label(self) -> str:
        return label_of(self.address.location if isinstance(self.address, OutsidePath) else self.address)


def check_media_paths(source: Source, roots: Sequence[str | None], limits: Limits) -> None:
    """Raise a `ConfigError` that gives the `media_root` to set. `roots` is the present one, as a list."""
    reading = ReadContext(limits)
    for shard in _some_shards(source, 3):
        paths = list(_paths(_first_rows(source, shard, reading)))
        outside = [path for path in paths if isinstance(path, OutsidePath)]
        are_all_outside = len(outside) == len(paths) >= (_LEAST_PATHS if shard else 1)
        if are_all_outside or (not shard and any(path.is_absolute for path in outside)):
            wanted = _wanted_root([*paths, *_paths(_searched(source, reading))], roots)
            raise ConfigError(
                f"{source.label(shard)} names {label_of(outside[0].location)[:500]!r}, which lies outside its "
                f"media_root. If you trust it with that folder, set media_root: {wanted}"
            )


def share_found(source: Source, limits: Limits, searches: bool) -> float | None:
    """The part of some rows' files that exist; None if they name none. Unless it `searches`, these are first rows."""
    files = [] if searches else _first_files(source, limits)
    tried = _some(files or _searched_files(source, limits), _FILES_TRIED)
    return sum(map(_RowFile.exists, tried)) / len(tried) if tried else None


def check_files_exist(source: Source, archives: Archives | None, limits: Limits) -> None:
    """Refuse a `media_root` that has none of the files, or several for one path. A part of a download may do."""
    files = _first_files(source, limits)
    for origin, address in files:
        try:
            if archives and isinstance(address, MemberPath):
                with suppress(BadSample):
                    archives.find(address, origin.reading, origin.storage_options)
        except AmbiguousPathError as error:
            raise ConfigError(str(error)) from None
    if not files or any(map(_RowFile.exists, _some(files, _FILES_TRIED))):
        return
    if not any(map(_RowFile.exists, _some([*files, *_searched_files(source, limits)], _FILES_TRIED_BEFORE_REFUSING))):
        fix = "Set it to the folder at which their paths start, or to the archives that hold them."
        if archives and archives.example:
            fix = f"The members of {archives.label} have names such as {archives.example!r}. {fix}"
        first = files[0].label[:500]
        raise ConfigError(f"media_root has none of the files of {source.label(0)}, such as {first!r}. {fix}")


def _wanted_root(paths: Sequence[object], roots: Sequence[str | None]) -> str:
    outside = [path for path in paths if isinstance(path, OutsidePath)]
    folder = common_folder([beside(path.location, "") for path in outside])
    if len(outside) == len(paths) and all(path.is_absolute for path in outside):
        return folder
    kept = [root and (label_of(root).rstrip("/") or "/") for root in roots]
    return json.dumps([*kept, folder], ensure_ascii=False)


def _first_files(source: Source, limits: Limits) -> list[_RowFile]:
    rows = (row for shard in _some_shards(source, 3) for row in _first_rows(source, shard, ReadContext(limits)))
    return [file for row in rows for file in _files(row)]


def _searched_files(source: Source, limits: Limits) -> list[_RowFile]:
    return [file for row in _searched(source, ReadContext(limits)) for file in _files(row)]


def _files(record: Record) -> list[_RowFile]:
    """Those of its columns, or else those that its text names, as a message's part does."""
    if not isinstance(origin := record.origin, LooseFiles):
        return []
    addresses: list[Any] = [os.fsdecode(each) if isinstance(each, LocalPath) else each for each in _paths([record])]
    if not (addresses or any(map(kind_of_suffix, record.members))) and "json" in record.members:
        with suppress(BadSample):
            addresses = list(map(origin.address_of, _names_in(parse(record.members["json"]))))
    files = [_RowFile(origin, address) for address in addresses if address]
    # Any other may be a folder of frames, or only a name.
    return [file for file in files if kind_of_suffix(file.label)] or (files if "mp4" in record.members else [])


def _names_in(row: Any) -> Iterator[str]:
    values = [row]
    while values:
        if isinstance(value := values.pop(), (list, dict)):
            values += reversed(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str):
            names = _IMG_TAG.findall(value) or [value]
            yield from (name for name in names if "." in name and len(name) < _LONGEST_PATH and kind_of_suffix(name))


def _some_shards(source: Source, most: int) -> list[int]:
    return [] if source.label(0).startswith(PIPE) else _some(range(len(source)), most)  # A command may work only once.


def _first_rows(source: Source, shard: int, reading: ReadContext) -> Iterator[Record]:
    return _head(source.read(shard, 0, reading), _FIRST_ROWS, _FIRST_BYTES)


def _searched(source: Source, reading: ReadContext) -> Iterator[Record]:
    """Rows from all over the source, since sorted rows begin in one folder of many."""
    for shard in _some_shards(source, _SEARCHED_SHARDS):
        with suppress(ShardError):
            if (size := source.size(shard, reading)) is None:
                yield from _head(source.read(shard, 0, reading), _SEARCHED_PARTS * _SEARCHED_ROWS, MB)
                continue
            for part in range(_SEARCHED_PARTS):
                start, end = size * part // _SEARCHED_PARTS, size * (part + 1) // _SEARCHED_PARTS
                yield from _head(source.scan(shard, start, end, reading), _SEARCHED_ROWS, MB)


def _head(records: Generator[Record, None, None], most_rows: int, most_bytes: int) -> Iterator[Record]:
    with suppress(ShardError), closing(records):  # It is counted when a lane comes to it.
        for record in islice(records, most_rows):
            yield record
            if (most_bytes := most_bytes - record.size) < 0:
                return


def _paths(records: Iterable[Record]) -> Iterator[object]:
    members = (each for record in records for each in record.members.values())
    return (each for each in members if isinstance(each, (str, LocalPath, OutsidePath)))


def _some(items: Sequence[T], most: int) -> list[T]:
    """Evenly spread, with the first and the last."""
    places = sorted({step * (len(items) - 1) // (most - 1) for step in range(most)})
    return [items[place] for place in places] if items else []
