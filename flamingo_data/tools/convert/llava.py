"""LLaVA's JSON and its relatives: records with turns, and images or paths into a folder of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from flamingo_data.common.media_types import VIDEO_SUFFIXES
from flamingo_data.errors import Skip
from flamingo_data.sources.rows.cells import is_blank, is_missing, structured
from flamingo_data.sources.rows.values import as_json
from flamingo_data.sources.vocabulary import (
    AUDIO_FIELDS,
    FILE_FIELD,
    IMAGE_FIELDS,
    SYSTEM_FIELDS,
    TURN_FIELDS,
    VIDEO_FIELDS,
    url_fields,
)
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.convert.conversion import Conversion
from flamingo_data.tools.convert.entries import Entry, Sharding, find_tables, image_folder, keyed_rows
from flamingo_data.tools.convert.images import File, ImageFolder, file_in, files_in

_IMAGE_COLUMNS = (*IMAGE_FIELDS, *url_fields("image", "img"))
_OTHER_MEDIA = {"video": (*VIDEO_FIELDS, *url_fields("video")), "audio": (*AUDIO_FIELDS, *url_fields("audio"))}
# The task reads these, and a CSV file holds them as text.
_VALUE_COLUMNS = ("tools", "chosen", "rejected", "kto_tag", "history")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_IMAGE_IN_TEXT = re.compile(r"<img>[^<>]+\.\w+</img>")


def llava(inputs: Sequence[str], image_dir: str | None, allow_outside: bool, sharding: Sharding) -> Conversion:
    tables = find_tables(inputs)
    images = image_folder(tables, image_dir, allow_outside)
    return sharding.convert("llava", partial(_entries, tables, images), _members, images)


def _entries(tables: list[str], images: ImageFolder) -> Iterator[Entry]:
    for key, row in keyed_rows(tables, [TURN_FIELDS]):
        # A table of mixed records has every column in every row, and says "none" in many ways.
        record = {name: _without_images(name, cell) for name, cell in row.items() if name not in TURN_FIELDS[1:]}
        for name in record.keys() & {*_IMAGE_COLUMNS, *_OTHER_MEDIA["video"], *_OTHER_MEDIA["audio"], *_VALUE_COLUMNS}:
            record[name] = None if is_missing(record[name]) else structured(record[name])
        if isinstance(tag := record.get("kto_tag"), str):
            record["kto_tag"] = _FLAGS.get(tag.lower(), tag)
        record.update({name: None for name in SYSTEM_FIELDS if name in record and is_blank(record[name])})
        turns = next((structured(row[name]) for name in TURN_FIELDS if not is_missing(row.get(name))), None)
        listed = list(filter(None, (files_in(row[name]) for name in _IMAGE_COLUMNS if name in row)))
        embedded = [files for files in listed if any(isinstance(file, bytes) for file in files)]
        files = next(iter(embedded or listed), None)
        if not files and isinstance(path := row.get(FILE_FIELD), str) and images.is_image(path):
            files = files_in(path)
        yield Entry(key, row.place, {**record, "conversations": turns}, files or _files_in_parts(turns))


def _file_name(record: dict[str, Any]) -> str:
    """The hub's folder data sets name an image or a video there, and others the document that a chat is about."""
    return str(record.get(FILE_FIELD)).lower()


def _without_images(name: str, cell: Any) -> Any:
    """Images that the table holds become members, so the record need not repeat them."""
    holds_images = name in _IMAGE_COLUMNS and any(isinstance(file, bytes) for file in files_in(cell))
    return None if holds_images else cell


def _parts(turns: Any) -> Iterator[dict[str, Any]]:
    """Of the turns whose content is a list, as in Hugging Face's chats."""
    for turn in turns if isinstance(turns, list) else []:
        content = turn.get("content") if isinstance(turn, dict) else None
        yield from (part for part in (content if isinstance(content, list) else []) if isinstance(part, dict))


def _files_in_parts(turns: Any) -> list[File]:
    files = []
    for part in _parts(turns):
        if part.get("type") in ("image", "image_url"):
            named = next(filter(None, map(part.get, ("image", "path", "url", "image_url"))), None)
            named = named.get("url", named) if isinstance(named, dict) else named
            files.append(file_in(named.removeprefix("file://") if isinstance(named, str) else named))
    return files


def _names_own_image(turn: dict[str, Any]) -> bool:
    """As Ollama's messages do in a field, and the first Qwen-VL's in their text."""
    text = turn.get("value") or turn.get("content")
    return bool(turn.get("images") or turn.get("image") or (isinstance(text, str) and _IMAGE_IN_TEXT.search(text)))


def _members(entry: Entry, images: ImageFolder, stats: Stats) -> dict[str, bytes]:
    # Roles and placeholders are left to the task, whose rules depend on the template.
    turns = entry.record["conversations"]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise Skip("bad_record", "'conversations' must be a list of turns")
    for medium, names in _OTHER_MEDIA.items():
        if any(map(entry.record.get, names)) or any(part.get("type") in names for part in _parts(turns)):
            raise Skip(f"{medium}_record", f"the record has {medium}, and only images are converted")
    if not entry.files and _file_name(entry.record).rpartition(".")[2] in VIDEO_SUFFIXES:
        raise Skip("video_record", "its file_name is a video, and only images are converted")
    if not entry.files and any(map(_names_own_image, turns)):
        raise Skip("bad_record", "a turn names its own image; list it under the record's 'images', and write <image>")
    if not all(entry.files):
        raise Skip("bad_record", "'image' must be a path, an image, or a list of them")
    members = {"json": as_json(entry.record)}
    for number, file in enumerate(entry.files):
        suffix, image = images.read_image(file)
        members[f"{number}.{suffix}"] = image
    return members
