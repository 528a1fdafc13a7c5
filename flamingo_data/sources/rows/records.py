"""Presents a row of a table as a record like a tar's, so that tasks need not know where a sample came from."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

import orjson

from flamingo_data.common.media_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix_by_content
from flamingo_data.errors import BadSample
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.media_root import MediaRoot, file_name
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.mapping import RowMapping, only_media
from flamingo_data.sources.vocabulary import FILE_FIELD, IMAGE_FIELDS, KEY_FIELDS, TEXT_FIELDS, VIDEO_FIELDS

#: In a row's JSON, the paths that gave way to members' names, of the columns that curation looks at.
PATHS = "__paths__"


class RecordMaker:
    def __init__(
        self, mapping: RowMapping, starts: Sequence[str], stem: str, media: Sequence[str], files: LooseFiles
    ) -> None:
        self._starts, self._stem, self._files, self._members = starts, stem, files, mapping.members
        self._root = MediaRoot([*starts[:1], *mapping.other_roots])
        self._image_suffix, self._media = mapping.image_suffix, {*map(str.lower, media), *mapping.files}
        self._keeps_paths = mapping.fields - self._media
        self._main = {*IMAGE_FIELDS, *VIDEO_FIELDS, FILE_FIELD, *map(str.lower, only_media(media))}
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
