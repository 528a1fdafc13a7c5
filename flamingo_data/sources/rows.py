"""Presents a row of a table as a record like a tar's, so that tasks need not know where a sample came from."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from flamingo_data.common.media_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix_by_content
from flamingo_data.errors import BadSample
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.media_root import MediaRoot, file_name
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import FileSource
from flamingo_data.sources.vocabulary import FILE_FIELD, IMAGE_FIELDS, KEY_FIELDS, TEXT_FIELDS, VIDEO_FIELDS
from flamingo_data.stores.locations import beside, label_of, name_of, scheme_of
from flamingo_data.stores.streams import ReadContext

#: In a row's JSON, the paths that gave way to members' names, of the columns that curation looks at.
PATHS = "__paths__"

_ENDING = re.compile(r"\.\w+(\.gz|\.zst)?$")


@dataclass(frozen=True)
class RowMapping:
    """What a source's config says about its rows. Names are in lower case."""

    #: Where paths start, which with None is beside the shard.
    media_root: str | None = None
    #: The members that the task reads, of `jpg` and `txt`. With None, any column may be wanted.
    task_members: frozenset[str] | None = None
    #: The columns that the config names inside `json`, and those that it names as members of their own.
    fields: frozenset[str] = frozenset()
    members: frozenset[str] = frozenset()
    #: Whether a function of the user's, or a field, may want the whole row.
    is_read_whole: bool = False
    #: The columns that `members` takes an image or a video from, and the suffix that it gives to an image.
    files: frozenset[str] = frozenset()
    image_suffix: str | None = None
    #: Further folders in which a row's files may lie.
    other_roots: tuple[str, ...] = ()

    @property
    def wants_all(self) -> bool:
        return self.is_read_whole or self.task_members is None

    def needed(self, columns: Sequence[str], media: Collection[str]) -> set[str]:
        """All of them if one that is asked for is missing, so that the error can list those that exist."""
        names = {column.lower() for column in columns}
        named = self.fields | {member.partition(".")[0] for member in self.members - {"txt", *IMAGE_SUFFIXES}}
        if self.wants_all or not names >= named or (not named and names.isdisjoint(TEXT_FIELDS)):
            return set(columns)
        wanted = {*KEY_FIELDS, *named, *_columns_of(self.members, media)}
        return {column for column in columns if column.lower() in wanted} | self.of_the_task(columns, media)

    def of_the_task(self, columns: Sequence[str], media: Collection[str]) -> set[str]:
        """Those that are read whatever the source's other keys say."""
        if self.task_members is None:
            return set(columns)
        wanted = _columns_of(self.task_members, media)
        return {column for column in columns if column.lower() in wanted}


class RowSource(FileSource):
    """Files of rows."""

    def __init__(
        self,
        locations: Sequence[str],
        storage_options: Mapping[str, Any] | None = None,
        mapping: RowMapping | None = None,
    ) -> None:
        super().__init__(locations, storage_options)
        self._mapping, self._folders = mapping or RowMapping(), _folders_of_namesakes(locations)

    def with_every_column(self) -> RowSource:
        mapping = RowMapping(self._mapping.media_root, other_roots=self._mapping.other_roots)
        whole = type(self)(self.locations, self.storage_options, mapping)
        whole._folders = {}  # A shard's keys must not depend on which others there are.
        return whole

    def is_local(self, shard: int) -> bool:
        return False

    def _maker(self, shard: int, reading: ReadContext, media: Sequence[str] = ()) -> RecordMaker:
        """`media` are the columns that hold bytes."""
        location = self.locations[shard]
        home = None if scheme_of(location) == "pipe" else beside(location, "")
        starts = [folder for folder in (self._mapping.media_root, home) if folder]
        stem = self._folders.get(location, "") + _stem(location)
        root = MediaRoot([*starts[:1], *self._mapping.other_roots])
        return RecordMaker(self._mapping, starts, stem, media, LooseFiles(reading, self.storage_options, root, starts))


def _stem(location: str) -> str:
    return _ENDING.sub("", name_of(location)).replace(".", "_")  # A tar could hold no key with a dot.


def _folders_of_namesakes(locations: Sequence[str]) -> dict[str, str]:
    """For files with one stem, what goes before it in a key: as few of their folders as tell them apart."""
    by_stem: dict[str, list[str]] = {}
    for location in dict.fromkeys(locations):
        by_stem.setdefault(_stem(location), []).append(location)
    folders = {}
    for namesakes in (each for each in by_stem.values() if len(each) > 1):
        paths = {each: label_of(each).replace(".", "_").split("/")[:-1] for each in namesakes}
        depths = range(1, max(map(len, paths.values())) + 1)
        counts = Counter("/".join(path[-depth:]) for path in paths.values() for depth in depths if depth <= len(path))
        for number, (location, path) in enumerate(paths.items()):
            endings = ("/".join(path[-depth:]) for depth in depths)
            # Pipes, and `a.json` beside `a.jsonl`, have only their place in the list.
            folders[location] = next((each for each in endings if counts[each] == 1), f"#{number}") + "/"
    return folders


def _columns_of(members: frozenset[str], media: Collection[str]) -> set[str]:
    images = (*IMAGE_FIELDS, FILE_FIELD, *map(str.lower, _only_media(media)))
    return {*(TEXT_FIELDS if "txt" in members else ()), *(() if members.isdisjoint(IMAGE_SUFFIXES) else images)}


def _only_media(media: Collection[str]) -> list[str]:
    """A table's only column of bytes holds its images or videos, whatever it is called."""
    return list(media) if len(media) == 1 else []


class RecordMaker:
    def __init__(
        self, mapping: RowMapping, starts: Sequence[str], stem: str, media: Sequence[str], files: LooseFiles
    ) -> None:
        self._starts, self._stem, self._files, self._members = starts, stem, files, mapping.members
        self._root = MediaRoot([*starts[:1], *mapping.other_roots])
        self._image_suffix, self._media = mapping.image_suffix, {*map(str.lower, media), *mapping.files}
        self._keeps_paths = mapping.fields - self._media
        self._main = {*IMAGE_FIELDS, *VIDEO_FIELDS, FILE_FIELD, *map(str.lower, _only_media(media))}
        self._has_json = mapping.wants_all or bool(mapping.fields or mapping.members)

    def broken(self, offset: int, problem: BadSample) -> Record:
        return Record(f"{self._stem}/{offset}", offset, {}, 0, problem, None)

    def record(self, row: dict[str, Any], offset: int, size: int) -> Record:
        """Each file in `row` becomes a member, and gives way to that member's name.

        Windows are cut by `size`. So that a resume finds the same ones, it must not depend on curation or on paths.
        """
        columns = {name.lower(): name for name in row}
        record = Record(f"{self._stem}/{offset}", offset, {}, size, None, self._files)
        for column in KEY_FIELDS:
            if type(key := row.get(columns.get(column, ""))) in (str, int) and key != "":
                record.key = str(key)
                break
        for column, name in columns.items():
            value = row[name]
            if isinstance(value, BadSample):
                record.problem, row[name] = value, None
            elif column in self._main or column in self._media:
                row[name] = self._attach_all(record, column, value)
                if column in self._keeps_paths:
                    row.setdefault(PATHS, {})[name] = value
            elif column in self._members and value is not None:
                record.members[column] = value if isinstance(value, bytes) else _as_member(value)
        for column in TEXT_FIELDS:
            if isinstance(text := row.get(columns.get(column, "")), str):
                record.members.setdefault("txt", _as_member(text))
                break
        if self._has_json or "txt" not in record.members:
            record.members["json"] = as_json(row)
        return record

    def _attach_all(self, record: Record, column: str, value: Any) -> Any:
        if not isinstance(value, list):
            return self._attach(record, column, "", value)
        numbers = itertools.count()
        return [None if item is None else self._attach(record, column, f"{next(numbers)}.", item) for item in value]

    def _attach(self, record: Record, column: str, number: str, value: Any) -> Any:
        content = value
        if isinstance(value, dict):
            content = value["bytes"] if isinstance(value.get("bytes"), bytes) else value.get("path")
        if isinstance(content, BadSample):
            record.problem = content
            return None
        if isinstance(content, bytes):
            suffix = suffix_by_content(content)
        elif (path := file_name(content)) and "://" not in path and not path.startswith("data:"):
            if not self._starts:
                record.problem = BadSample("missing_file", "a pipe has no folder for its paths; set media_root")
                return value
            content, suffix = self._root.resolve(path, *self._starts), os.path.splitext(path)[1][1:].lower()
        else:
            return value
        if suffix not in IMAGE_SUFFIXES and suffix not in VIDEO_SUFFIXES:
            # It keeps its place among the images or videos, and its decoder says what is wrong with it.
            suffix = "jpg" if column in IMAGE_FIELDS else "mp4" if column in VIDEO_FIELDS else None
        # Whatever its format, the row's own image is what `members` replaces.
        name = (
            self._image_suffix
            if self._image_suffix and suffix in IMAGE_SUFFIXES and not number
            else f"{number}{suffix}"
        )
        if not suffix or column not in self._main or name in record.members:
            name = f"{column}.{number}{suffix or ''}".rstrip(".")
        record.members[name] = content
        if column in self._members and not number:
            record.members.setdefault(column, content)
        return name


def _as_member(value: Any) -> bytes:
    return value.encode(errors="surrogatepass") if isinstance(value, str) else as_json(value).strip(b'"')  # A date.


def as_json(value: Any) -> bytes:
    try:
        return bytes(memoryview(orjson.dumps(value, default=str)))  # Its own result holds on to 4 kB or more.
    except TypeError:  # Half a surrogate pair, or a huge integer.
        return json.dumps(value, default=str, skipkeys=True).encode()
