"""Sample counts that are recorded beside the shards."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, NamedTuple

from flamingo_data.common.files import decode_text
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.patterns import expand_braces, shards_in_folder
from flamingo_data.stores.locations import PIPE, beside, label_of, name_of, scheme_of
from flamingo_data.stores.opening import open_bytes, read_small_file
from flamingo_data.stores.streams import AccessDenied, ObjectFacts, ReadContext

SIZES_FILE = "sizes.json"
INFO_FILE = "_info.json"
_READERS = 16
_FIX = "Write it again with 'flamingo-data validate SHARDS --write-sizes'."


def total_samples(
    locations: Sequence[str], reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> int | None:
    """From `sizes.json`, `_info.json`, `__len__` or img2dataset's `NNNNN_stats.json`.

    None unless those account for exactly these shards.
    """
    total = 0
    for shards in _by_folder(locations):
        if (count := _Folder(shards[0], reading, storage_options).total(shards)) is None:
            return None
        total += count
    return total


def samples_by_shard(
    locations: Sequence[str], reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> list[int | None]:
    """From the same files. None for a shard whose own count is not recorded."""
    counts: dict[str, int | None] = {}
    for shards in _by_folder(locations):
        counts.update(zip(shards, _Folder(shards[0], reading, storage_options).counts(shards)))
    return [counts[location] for location in locations]


def _by_folder(locations: Sequence[str]) -> Iterable[list[str]]:
    folders: dict[str, list[str]] = {}
    for location in locations:
        folder = PIPE if location.startswith(PIPE) else location.partition("?")[0].rpartition("/")[0]
        folders.setdefault(folder, []).append(location)
    return folders.values()


def recorded_sizes(
    shard: str, reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> dict[str, int] | None:
    """The `sizes.json` beside `shard`, as file name to count; None if there is none."""
    return _Folder(shard, reading, storage_options).sizes()


def recorded_splits(
    shard: str, reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> dict[str, dict[str, int | None]] | None:
    """The splits in the `_info.json` beside `shard`, each as file name to count; None if there is none."""
    splits = _Folder(shard, reading, storage_options).splits()
    return None if splits is None else {name: split.counts for name, split in splits.items()}


class _Split(NamedTuple):
    #: By file name.
    counts: dict[str, int | None]
    total: int | None


class _Folder:
    """The folder that holds `shard`."""

    def __init__(self, shard: str, reading: ReadContext, storage_options: Mapping[str, Any] | None) -> None:
        self._shard, self._reading, self._storage_options = shard, reading, storage_options

    def total(self, shards: list[str]) -> int | None:
        for way in self._from_sizes, self._from_info, self._from_length, self._from_stats:
            if (total := way(shards)) is not None:
                return total
        return None

    def counts(self, shards: list[str]) -> list[int | None]:
        counts: list[int | None] = [None] * len(shards)
        for way in self._in_sizes, self._in_info, self._in_stats:
            if None in counts:
                counts = [found if known is None else known for known, found in zip(counts, way(shards))]
        return counts

    def _in_sizes(self, shards: list[str]) -> list[int | None]:
        return list(map((self.sizes() or {}).get, map(name_of, shards)))

    def _in_info(self, shards: list[str]) -> list[int | None]:
        counts = {name: count for split in (self.splits() or {}).values() for name, count in split.counts.items()}
        return list(map(counts.get, map(name_of, shards)))

    def _in_stats(self, shards: list[str]) -> list[int | None]:
        if all(self._successes(shard) is None for shard in shards[:3]):
            return [None] * len(shards)
        with ThreadPoolExecutor(_READERS) as pool:
            return list(pool.map(self._successes, shards))

    def _from_sizes(self, shards: list[str]) -> int | None:
        return self._sum(shards, self._in_sizes(shards))

    def _from_stats(self, shards: list[str]) -> int | None:
        return self._sum(shards, self._in_stats(shards))

    def _from_info(self, shards: list[str]) -> int | None:
        """A split's total says nothing of a part of it."""
        if (total := self._sum(shards, self._in_info(shards))) is not None:
            return total
        names = set(map(name_of, shards))
        splits = [split for split in (self.splits() or {}).values() if split.counts.keys() <= names]
        if not self._are_exactly(shards, [name for split in splits for name in split.counts]):
            return None
        totals = [split.total for split in splits]
        return None if None in totals else sum(filter(None, totals))

    def _from_length(self, shards: list[str]) -> int | None:
        """It counts the whole folder, which a web server does not list."""
        location = beside(self._shard, "__len__")
        if (length := self._load(location)) is None:
            return None
        length = _count(length, location)
        if scheme_of(location) in ("http", "https"):
            return None
        try:
            found = shards_in_folder(beside(self._shard, ""), self._reading.limits, self._storage_options)
        except AccessDenied:
            return None
        return length if self._are_exactly(shards, list(map(name_of, found))) else None

    def _sum(self, shards: list[str], counts: list[int | None]) -> int | None:
        unlisted = [shard for shard, count in zip(shards, counts) if count is None]
        return sum(filter(None, counts)) if len(unlisted) < len(shards) and self._are_gaps(unlisted) else None

    def _are_exactly(self, shards: list[str], names: list[str]) -> bool:
        """Whether the shards are those of these names, each once, but for gaps."""
        known = set(names)
        if not names or sorted(name for name in map(name_of, shards) if name in known) != sorted(names):
            return False
        return self._are_gaps([shard for shard in shards if name_of(shard) not in known])

    def _are_gaps(self, shards: list[str]) -> bool:
        """Whether none of them exists, as in a range with holes in its numbering."""
        with ThreadPoolExecutor(_READERS) as pool:
            runs = (shards[start : start + _READERS] for start in range(0, len(shards), _READERS))
            return all(all(pool.map(self._is_gap, run)) for run in runs)

    def _is_gap(self, shard: str) -> bool:
        try:
            with closing(open_bytes(shard, self._reading, self._storage_options, ObjectFacts())) as source:
                return source.size() == 0
        except ShardError as error:
            return error.reason == "missing"

    def sizes(self) -> dict[str, int] | None:
        location = beside(self._shard, SIZES_FILE)
        sizes = self._load(location)
        if sizes is None:
            return None
        if not isinstance(sizes, dict):
            raise ConfigError(f"{label_of(location)} must map file names to sample counts. {_FIX}")
        return {name: _count(count, location) for name, count in sizes.items()}

    def splits(self) -> dict[str, _Split] | None:
        location = beside(self._shard, INFO_FILE)
        info = self._load(location)
        if not (isinstance(info, dict) and isinstance(info.get("splits"), dict)):
            return None
        return {name: self._split(name, split, location) for name, split in info["splits"].items()}

    def _split(self, name: str, split: Any, location: str) -> _Split:
        names = split.get("filenames") if isinstance(split, dict) else None
        names = expand_braces(names, self._reading.limits) if isinstance(names, str) else names
        if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
            raise ConfigError(f"Split {name!r} in {label_of(location)} needs 'filenames', a list of its shards.")
        lengths, total = split.get("shard_lengths"), split.get("num_samples")
        if isinstance(lengths, list) and len(lengths) == len(names):
            counts = [_count(length, location) for length in lengths]
            return _Split(dict(zip(names, counts)), sum(counts))
        return _Split(dict.fromkeys(names), None if total is None else _count(total, location))

    def _successes(self, shard: str) -> int | None:
        location = beside(shard, f"{name_of(shard).partition('.')[0]}_stats.json")
        stats = self._load(location)
        return _count(stats["successes"], location) if isinstance(stats, dict) and "successes" in stats else None

    def _load(self, location: str) -> Any:
        if self._shard.startswith(PIPE):  # A command has no neighbours.
            return None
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
