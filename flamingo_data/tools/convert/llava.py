"""LLaVA's JSON: records with `conversations`, and paths into a folder of images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from flamingo_data.errors import Skip
from flamingo_data.stream.stats import Tally
from flamingo_data.tools.convert.conversion import Conversion
from flamingo_data.tools.convert.entries import Entry, Sharding, find_tables, keyed_rows, parsed, to_json
from flamingo_data.tools.convert.images import ImageFolder


def llava(inputs: Sequence[str], image_dir: str, allow_outside: bool, sharding: Sharding) -> Conversion:
    entries = partial(_entries, find_tables(inputs))
    return sharding.convert("llava", entries, _members, ImageFolder(image_dir, allow_outside))


def _entries(tables: list[str]) -> Iterator[Entry]:
    for key, row in keyed_rows(tables, ["conversations"]):
        named = parsed(row.get("image") or row.get("images") or [])
        # A path that is not text becomes a file without a name, for `_members` to count.
        files = [(path,) if isinstance(path, str) else () for path in (named if isinstance(named, list) else [named])]
        yield Entry(key, row.place, {**row, "conversations": parsed(row.get("conversations"))}, files)


def _members(entry: Entry, images: ImageFolder, tally: Tally) -> dict[str, bytes]:
    # Roles and placeholders are left to the task, whose rules depend on the template.
    turns = entry.record["conversations"]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise Skip("bad_record", "'conversations' must be a list of turns")
    if not all(entry.files):
        raise Skip("bad_record", "'image' must be a path or a list of paths")
    if entry.record.get("video"):
        raise Skip("video_record", "the record names a video, and only images are converted")
    members = {"json": to_json(entry.record)}
    for number, names in enumerate(entry.files):
        suffix, image = images.read_image(*names)
        members[f"{number}.{suffix}"] = image
    return members
