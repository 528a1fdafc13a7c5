"""Looks at a source's first rows, so that a wrong `media_root` is an error at the start and not a run of skips."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.manifest import LocalPath
from flamingo_data.sources.media_root import OutsidePath, common_folder
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.stores.locations import PIPE, beside, label_of
from flamingo_data.stores.streams import ReadContext

_FIRST_ROWS, _FIRST_BYTES = 32, MB // 16
# So many paths of a later shard, all outside, are no accident.
_LEAST_PATHS = 8
# The search for a folder that holds every file, which only a run that is refused pays for.
_SEARCHED_SHARDS, _SEARCHED_PARTS, _SEARCHED_ROWS = 16, 8, 256


def check_media_paths(source: Source, roots: Sequence[str | None], limits: Limits) -> None:
    """Raise a `ConfigError` that gives the `media_root` to set. `roots` is the present one, as a list."""
    if source.label(0).startswith(PIPE):  # Its command may work only once.
        return
    reading = ReadContext(limits)
    for shard in _spread(len(source), 3):
        paths = list(_paths(source.read(shard, 0, reading), _FIRST_ROWS, _FIRST_BYTES))
        outside = [path for path in paths if isinstance(path, OutsidePath)]
        are_all_outside = len(outside) == len(paths) >= (_LEAST_PATHS if shard else 1)
        if are_all_outside or (not shard and any(path.is_absolute for path in outside)):
            wanted = _wanted_root([*paths, *_searched(source, reading)], roots)
            raise ConfigError(
                f"{source.label(shard)} names {label_of(outside[0].location)[:500]!r}, which lies outside its "
                f"media_root. If you trust it with that folder, set media_root: {wanted}"
            )


def _wanted_root(paths: Sequence[object], roots: Sequence[str | None]) -> str:
    outside = [path for path in paths if isinstance(path, OutsidePath)]
    folder = common_folder([beside(path.location, "") for path in outside])
    if len(outside) == len(paths) and all(path.is_absolute for path in outside):
        return folder
    kept = [root and (label_of(root).rstrip("/") or "/") for root in roots]
    return json.dumps([*kept, folder], ensure_ascii=False)


def _searched(source: Source, reading: ReadContext) -> Iterator[object]:
    """Paths from all over the source, since sorted rows begin in one folder of many."""
    for shard in _spread(len(source), _SEARCHED_SHARDS):
        with suppress(ShardError):
            if (size := source.size(shard, reading)) is None:
                yield from _paths(source.read(shard, 0, reading), _SEARCHED_PARTS * _SEARCHED_ROWS, MB)
                continue
            for part in range(_SEARCHED_PARTS):
                start, end = size * part // _SEARCHED_PARTS, size * (part + 1) // _SEARCHED_PARTS
                yield from _paths(source.scan(shard, start, end, reading), _SEARCHED_ROWS, MB)


def _paths(records: Generator[Record, None, None], most_rows: int, most_bytes: int) -> Iterator[object]:
    with suppress(ShardError), closing(records):  # It is counted when a lane comes to it.
        for record in islice(records, most_rows):
            yield from (each for each in record.members.values() if isinstance(each, (str, LocalPath, OutsidePath)))
            if (most_bytes := most_bytes - record.size) < 0:
                return


def _spread(count: int, most: int) -> list[int]:
    """With the first and the last."""
    return sorted({step * (count - 1) // (most - 1) for step in range(most)})
