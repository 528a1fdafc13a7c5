"""Presents a row of a table as a record like a tar's, so that tasks need not know where a sample came from."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from flamingo_data.common.media_types import (
    AUDIO,
    IMAGE,
    IMAGE_SUFFIXES,
    VIDEO,
    VIDEO_SUFFIXES,
    kind_of_suffix,
    suffix_by_content,
)
from flamingo_data.errors import BadSample
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.media_root import file_name
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.cells import is_blank
from flamingo_data.sources.rows.mapping import DIGESTED_FILES, RowMapping, only_media
from flamingo_data.sources.rows.values import (
    as_column_member,
    as_json,
    decode_payload,
    file_content,
    is_payload,
    replace_bytes,
    text_in,
)
from flamingo_data.sources.vocabulary import (
    CAPTION_FIELDS,
    FILE_FIELD,
    IMAGE_FIELDS,
    KEY_FIELDS,
    ORIGIN_FIELDS,
    TEXT_FIELDS,
    VIDEO_FIELDS,
)

#: In a row's JSON, the paths that gave way to members' names, of the columns that curation looks at.
PATHS = "__paths__"

_KINDS = {**dict.fromkeys(IMAGE_FIELDS, IMAGE), **dict.fromkeys(VIDEO_FIELDS, VIDEO)}
_USUAL_SUFFIXES: dict[str | None, str] = {IMAGE: "jpg", VIDEO: "mp4"}
_FILE_KEYS = {"bytes", "path"}
_READ_SUFFIXES = frozenset((*IMAGE_SUFFIXES, *VIDEO_SUFFIXES))
# Columns of pictures that go with a row's image, and cannot be that image.
_ANNOTATION = re.compile("mask|depth|seg|thumb|label|cond|edge|pose")


class ByteColumns(NamedTuple):
    """The columns that a table's schema says hold bytes. JSON has none."""

    #: Those of bytes, of `{bytes, path}`, or of lists of either.
    media: Collection[str] = ()
    #: Those with bytes anywhere else, as in a message's parts.
    nested: Collection[str] = ()


class RecordMaker:
    """Makes the records of one shard. A row without a key gets `stem` and its offset."""

    def __init__(self, mapping: RowMapping, stem: str, byte_columns: ByteColumns, files: LooseFiles) -> None:
        self._mapping, self._stem, self._files = mapping, stem, files
        self._interprets = interprets = not mapping.is_for_digest
        media = [column for column in byte_columns.media if not interprets or column.lower() not in CAPTION_FIELDS]
        self._media = {*map(str.lower, media), *mapping.files}
        self._nested = {*byte_columns.nested, *byte_columns.media} - {*media} if interprets else set()
        self._keeps_paths = mapping.fields - self._media
        #: The columns of the row's own images and videos, whose members are not named after them.
        self._main = {*((*_KINDS, FILE_FIELD) if interprets else DIGESTED_FILES), *only_media(media)}
        self._has_json = mapping.wants_all or bool(mapping.fields or mapping.members)
        self._wants_image = "jpg" in (mapping.task_members or ())
        self._may_want_caption = interprets and (self._wants_image or mapping.task_members is None)

    def broken(self, offset: int, problem: BadSample) -> Record:
        return Record(f"{self._stem}/{offset}", offset, {}, 0, problem, None)

    def record(self, row: dict[str, Any], offset: int, size: int) -> Record:
        """Each file in `row` becomes a member, and gives way to that member's name in the member `json`.

        Windows are cut by `size`. So that a resume finds the same ones, it must not depend on curation or on paths.
        """
        columns = {name.lower(): name for name in row}
        record = Record(f"{self._stem}/{offset}", offset, {}, size, None, self._files)
        for column in KEY_FIELDS:
            if type(key := row.get(columns.get(column, ""))) in (str, int) and key != "":
                record.key = str(key)
                break
        own = [column for column in columns if column in self._main]
        origins = self._origins({column: row[columns[column]] for column in own}) if len(own) > 1 else ()
        unused = len(columns) - sum(column in columns for column in KEY_FIELDS)
        for column, name in columns.items():
            value, count = row[name], len(record.members)
            if isinstance(value, BadSample):
                record.problem, row[name] = value, None
            elif (column in self._main or column in self._media) and column not in origins:
                row[name] = self._attach_all(record, column, value)
                unused -= len(record.members) > count and isinstance(row[name], str) and column in self._main
                if column in self._keeps_paths or (self._mapping.keeps_paths and not _is_embedded(value)):
                    row.setdefault(PATHS, {})[name] = value
            else:
                if name in self._nested:
                    row[name] = self._attach_nested(record, column, value)
                if column in self._mapping.members and value is not None and value == value:  # NaN is no value.
                    record.members[column] = as_column_member(value if isinstance(value, bytes) else row[name])
        if isinstance(text := self._text(record, row, columns), str):
            record.members.setdefault("txt", text.encode(errors="surrogatepass"))
        if self._has_json or unused > 1 or "txt" not in record.members:
            record.members["json"] = as_json(row) if self._interprets else as_json(row, str)
        return record

    def _text(self, record: Record, row: dict[str, Any], columns: dict[str, str]) -> Any:
        """A list of captions is left to the task, which finds it in `json`."""
        if self._may_want_caption and any(map(kind_of_suffix, record.members)):
            for column in CAPTION_FIELDS:
                text = row[columns[column]] if column in columns else None
                if text and isinstance(text, (str, list)) and not is_blank(text):
                    return text
        for column in TEXT_FIELDS:
            if isinstance(text := row.get(columns.get(column, "")), str):
                return text
        return None

    def _origins(self, values: dict[str, Any]) -> set[str]:
        """The columns whose paths only say where the row's image or video came from, and so stay text."""
        if not self._interprets:
            return set()
        embedded = {column: kind for column, value in values.items() if (kind := _embedded_kind(column, value))}
        named = {_KINDS.get(column) for column in values if column in DIGESTED_FILES and values[column]}
        origins = set()
        for column in values.keys() - embedded.keys() - self._mapping.files:
            kind = _KINDS.get(column)
            if column in ORIGIN_FIELDS or (column == "image" and "image_bytes" in embedded):
                is_embedded = kind in embedded.values() if kind else bool(embedded)
                if is_embedded or (column not in DIGESTED_FILES and kind in named):
                    origins.add(column)
        return origins

    def _attach_nested(self, record: Record, column: str, value: Any) -> Any:
        if isinstance(value, bytes) and column in CAPTION_FIELDS:  # If it is no UTF-8, the task will say so.
            return value.decode(errors="surrogateescape")
        numbers = itertools.count()

        def store(data: bytes) -> str:
            name = f"{column}.{next(numbers)}.{suffix_by_content(data) or ''}".rstrip(".")
            record.members[name] = data
            return name

        return replace_bytes(value, store)

    def _attach_all(self, record: Record, column: str, value: Any) -> Any:
        if not isinstance(value, list):
            return self._attach(record, column, "", value)
        numbers = itertools.count()
        return [None if item is None else self._attach(record, column, f"{next(numbers)}.", item) for item in value]

    def _attach(self, record: Record, column: str, number: str, value: Any) -> Any:
        """Make a member of one file, and return its name. A value that is no file, such as a URL, comes back."""
        content = file_content(value)
        if isinstance(content, BadSample):
            record.problem = content
            return None
        if isinstance(content, bytes):
            suffix = suffix_by_content(content)
        elif is_payload(content):
            if not self._interprets:
                return value
            suffix = suffix_by_content(content := decode_payload(content))
        elif (path := file_name(content)) and "://" not in path:
            if (content := self._files.address_of(path)) is None:
                record.problem = BadSample("missing_file", "a pipe has no folder for its paths; set media_root")
                return value
            suffix = os.path.splitext(path)[1][1:].lower()
        else:
            return value
        name = self._member_name(record, column, number, suffix := self._suffix(column, suffix))
        record.members[name] = content
        if column in self._mapping.members and not number:
            record.members.setdefault(column, content)
        if self._interprets and _KINDS.get(column) == VIDEO and isinstance(value, dict) and value.keys() - _FILE_KEYS:
            return {**{key: value[key] for key in value if key not in _FILE_KEYS}, "path": name}  # Such as its bounds.
        is_maybe_text = self._interprets and not suffix and isinstance(value, bytes)
        return text if is_maybe_text and (text := text_in(value)) is not None else name

    def _suffix(self, column: str, found: str | None) -> str | None:
        """A file of another type keeps its place among the images or videos, whose decoders go by the content."""
        if found in _READ_SUFFIXES:
            return found
        kind = _KINDS.get(column)
        if self._interprets and not kind:
            kind = kind_of_suffix(found) or (IMAGE if column == FILE_FIELD and self._wants_image else None)
        return found if kind == AUDIO else _USUAL_SUFFIXES.get(kind)

    def _member_name(self, record: Record, column: str, number: str, suffix: str | None) -> str:
        name = f"{number}{suffix}"
        if self._mapping.image_suffix and suffix in IMAGE_SUFFIXES and not number:
            name = self._mapping.image_suffix  # Whatever its format, the row's own image is what `members` replaces.
        if suffix not in _READ_SUFFIXES or column not in self._main or name in record.members:
            name = f"{column}.{number}{suffix or ''}".rstrip(".")
        return name


def _is_embedded(value: Any) -> bool:
    contents = map(file_content, value if isinstance(value, list) else [value])
    return any(isinstance(content, (bytes, BadSample)) or is_payload(content) for content in contents)


def _embedded_kind(column: str, value: Any) -> str | None:
    """`IMAGE` or `VIDEO` if the value holds such a file itself, or a list of them."""
    for content in map(file_content, value if isinstance(value, list) else [value]):
        if column in _KINDS and (isinstance(content, bytes) or is_payload(content)):
            return _KINDS[column]
        if isinstance(content, bytes) and not _ANNOTATION.search(column):
            return kind if (kind := kind_of_suffix(suffix_by_content(content))) != AUDIO else None
    return None
