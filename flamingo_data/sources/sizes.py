"""Sample counts that are recorded beside the shards."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.files import decode_text
from flamingo_data.sources.patterns import expand_braces
from flamingo_data.stores.locations import PIPE, beside, label_of, name_of, scheme_of
from flamingo_data.stores.opening import open_bytes, read_small_file
from flamingo_data.stores.streams import AccessDenied, ReadContext

SIZES_FILE = "sizes.json"
INFO_FILE = "_info.json"
_FIX = "Write it again with 'flamingo-data validate SHARDS --write-sizes'."


def total_samples(
    locations: Sequence[str], reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> int | None:
    """Sum `sizes.json`, `_info.json`, `__len__` or img2dataset's `NNNNN_stats.json`; None if unknown."""
    folders: dict[str, list[str]] = {}
    for location in locations:
        if location.startswith(PIPE):
            return None
        folders.setdefault(location.partition("?")[0].rpartition("/")[0], []).append(location)
    total = 0
    for shards in folders.values():
        count = _Folder(shards[0], reading, storage_options).count(shards)
        if count is None:
            return None
        total += count
    return total


def recorded_sizes(
    shard: str, reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> dict[str, int] | None:
    """The `sizes.json` beside `shard`, as file name to count; None if there is none."""
    return None if scheme_of(shard) == "pipe" else _Folder(shard, reading, storage_options).sizes()


def recorded_splits(
    shard: str, reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> dict[str, dict[str, int | None]] | None:
    """The splits in the `_info.json` beside `shard`, each as file name to count; None if there is none."""
    return None if scheme_of(shard) == "pipe" else _Folder(shard, reading, storage_options).splits()


class _Folder:
    """The folder that holds `shard`."""

    def __init__(self, shard: str, reading: ReadContext, storage_options: Mapping[str, Any] | None) -> None:
        self._shard, self._reading, self._storage_options = shard, reading, storage_options

    def count(self, shards: list[str]) -> int | None:
        sizes = self.sizes() or {}
        # A shard that is not listed counts as empty, since a range may have gaps.
        if listed := [sizes[name] for name in map(name_of, shards) if name in sizes]:
            return sum(listed)
        lengths = {name: count for split in (self.splits() or {}).values() for name, count in split.items()}
        if None not in (counts := [lengths.get(name_of(shard)) for shard in shards]):
            return sum(filter(None, counts))
        length_file = beside(self._shard, "__len__")
        if (length := self._load(length_file)) is not None:
            return _count(length, length_file)
        if all(self._successes(shard) is None for shard in shards[:3]):
            return None
        with ThreadPoolExecutor(16) as pool:
            return sum(filter(None, pool.map(self._successes, shards)))

    def sizes(self) -> dict[str, int] | None:
        location = beside(self._shard, SIZES_FILE)
        sizes = self._load(location)
        if sizes is None:
            return None
        if not isinstance(sizes, dict):
            raise ConfigError(f"{label_of(location)} must map file names to sample counts. {_FIX}")
        return {name: _count(count, location) for name, count in sizes.items()}

    def splits(self) -> dict[str, dict[str, int | None]] | None:
        location = beside(self._shard, INFO_FILE)
        info = self._load(location)
        if not (isinstance(info, dict) and isinstance(info.get("splits"), dict)):
            return None
        return {name: self._split(name, split, location) for name, split in info["splits"].items()}

    def _split(self, name: str, split: Any, location: str) -> dict[str, int | None]:
        names = split.get("filenames") if isinstance(split, dict) else None
        names = expand_braces(names, self._reading.limits) if isinstance(names, str) else names
        if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
            raise ConfigError(f"Split {name!r} in {label_of(location)} needs 'filenames', a list of its shards.")
        lengths, total = split.get("shard_lengths"), split.get("num_samples")
        if isinstance(lengths, list) and len(lengths) == len(names):
            return {each: _count(length, location) for each, length in zip(names, lengths)}
        if total is None:
            return dict.fromkeys(names)
        return {each: (_count(total, location) + number) // len(names) for number, each in enumerate(names)}

    def _successes(self, shard: str) -> int | None:
        location = beside(shard, f"{name_of(shard).partition('.')[0]}_stats.json")
        stats = self._load(location)
        return _count(stats["successes"], location) if isinstance(stats, dict) and "successes" in stats else None

    def _load(self, location: str) -> Any:
        try:
            data = read_small_file(location, self._reading, self._storage_options)
        except AccessDenied:
            # A public bucket answers so for a file that it lacks, and a shard's signature is none for its neighbours.
            # It is an error only if the shard is refused too.
            with suppress(ShardError), closing(open_bytes(self._shard, self._reading, self._storage_options)) as shard:
                shard.read(0, 1)
            return None
        try:
            return None if data is None else json.loads(decode_text(data))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{label_of(location)} is not valid JSON: {error}. {_fix(location)}") from None


def _fix(location: str) -> str:
    return "Repair it, or copy it again." if name_of(location) == INFO_FILE else _FIX


def _count(value: Any, location: str) -> int:
    if type(value) is int and value >= 0:
        return value
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal():
        raise ConfigError(f"{label_of(location)} holds {value!r:.40} where a sample count belongs. {_fix(location)}")
    return int(text)
