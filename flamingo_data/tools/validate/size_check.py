"""Compares counted shards with the `sizes.json` beside them, and writes that file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from flamingo_data.common.files import atomic_write
from flamingo_data.errors import ConfigError
from flamingo_data.sources.sizes import SIZES_FILE, recorded_sizes
from flamingo_data.sources.source import FileSource
from flamingo_data.stores.locations import beside, label_of, name_of, scheme_of
from flamingo_data.stores.streams import ReadContext
from flamingo_data.tools.validate.survey import Problem, ShardCount, Survey

_UNCOUNTED = ("missing", "unreadable")


def size_problems(
    shards: FileSource, survey: Survey, reading: ReadContext, patterns: Sequence[str] = ()
) -> list[Problem]:
    """A folder or a glob among `patterns` only finds the shards that exist; `sizes.json` knows the lost ones."""
    problems = []
    for first, counts in _by_folder(shards, survey):
        try:
            sizes = recorded_sizes(first, reading, shards.storage_options)
        except ConfigError as error:
            problems.append(Problem("wrong_size", label_of(beside(first, SIZES_FILE)), str(error)))
            continue
        if sizes is None:
            continue
        for name, count in counts.items():
            if _was_counted(count) and sizes.get(name, 0) != count.samples:
                recorded = f"says {sizes[name]:,}" if name in sizes else "does not list it"
                detail = f"it holds {count.samples:,} samples, but {SIZES_FILE} {recorded}"
                problems.append(Problem("wrong_size", shards.label(count.shard), detail))
        for name, samples in sizes.items():
            if name not in counts and samples and _is_lost(beside(first, name), patterns):
                detail = f"{SIZES_FILE} lists it with {samples:,} samples"
                problems.append(Problem("missing", label_of(beside(first, name)), detail))
    return problems


def check_writable(shards: FileSource) -> None:
    if remote := next((location for location in shards.locations if scheme_of(location) != "file"), None):
        raise ConfigError(
            f"Cannot write {SIZES_FILE} beside {label_of(remote)}. Pass --sizes-file {SIZES_FILE}, and upload it."
        )


def write_sizes_beside(shards: FileSource, survey: Survey, reading: ReadContext) -> list[str]:
    """Write each folder's `sizes.json` and return their paths. Other shards that still exist keep their entries."""
    paths = []
    for first, counts in _by_folder(shards, survey):
        try:
            recorded = recorded_sizes(first, reading) or {}
        except ConfigError:
            recorded = {}
        if sizes := _sizes(counts):
            kept = {name: samples for name, samples in recorded.items() if os.path.exists(beside(first, name))}
            paths.append(_save(beside(first, SIZES_FILE), {**kept, **sizes}))
    return paths


def write_sizes_to(path: str, shards: FileSource, survey: Survey) -> str:
    counts: dict[str, ShardCount] = {}
    for location, count in zip(shards.locations, survey.counts):
        if scheme_of(location) == "pipe" and name_of(location) == location:
            raise ConfigError(f"{SIZES_FILE} lists shards by name, but the pipe: command names no .tar file.")
        if counts.setdefault(name_of(location), count) is not count:
            raise ConfigError(f"Two shards are named {name_of(location)}. Write {SIZES_FILE} for one folder at a time.")
    return _save(os.path.abspath(path), _sizes(counts))


def _by_folder(shards: FileSource, survey: Survey) -> Iterator[tuple[str, dict[str, ShardCount]]]:
    """For each folder, its first shard's location and its counts by file name."""
    folders: dict[str, tuple[str, dict[str, ShardCount]]] = {}
    for location, count in zip(shards.locations, survey.counts):
        if scheme_of(location) != "pipe":
            _, counts = folders.setdefault(beside(label_of(location), ""), (location, {}))
            counts[name_of(location)] = count
    return iter(folders.values())


def _was_counted(count: ShardCount) -> bool:
    return not (count.problem and count.problem.kind in _UNCOUNTED)


def _sizes(counts: dict[str, ShardCount]) -> dict[str, int]:
    return {name: count.samples for name, count in counts.items() if _was_counted(count)}


def _is_lost(location: str, patterns: Sequence[str]) -> bool:
    if scheme_of(location) == "file":
        if os.path.exists(location):
            return False
        patterns = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
    return any(fnmatchcase(location, each) or beside(location, "") == each.rstrip("/") + "/" for each in patterns)


def _save(path: str, sizes: dict[str, int]) -> str:
    try:
        with atomic_write(path) as file:
            file.write(json.dumps(sizes, indent=1, sort_keys=True).encode() + b"\n")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place with --sizes-file.") from None
    return path
