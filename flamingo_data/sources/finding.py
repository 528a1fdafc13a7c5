"""Which files a source's `shards` and `split` stand for."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from flamingo_data.common import checks
from flamingo_data.common.files import decode_text, encoding_of
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.formats import format_of
from flamingo_data.sources.media_root import locate
from flamingo_data.sources.patterns import (
    ShardSpec,
    expand_braces,
    expand_patterns,
    expand_shards,
    patterns_of,
)
from flamingo_data.sources.rows.arrow.folders import DatasetFolders, is_derived
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.sources.sizes import INFO_FILE, recorded_splits
from flamingo_data.sources.source import FileSource
from flamingo_data.sources.splits import TRAIN, Splits, splits_by_path
from flamingo_data.stores.locations import beside, has_wildcard, label_of, name_of, scheme_of
from flamingo_data.stores.opening import open_bytes, read_small_file
from flamingo_data.stores.streams import ReadContext

logger = logging.getLogger("flamingo_data")

_LIST_SUFFIXES = (".txt", ".list", ".lst")
_JSON_NAMES = re.compile(r'\s*\[\s*"')


def open_shards(
    spec: ShardSpec,
    limits: Limits,
    storage_options: Mapping[str, Any] | None = None,
    split: str | None = None,
    mapping: RowMapping | None = None,
) -> FileSource:
    """The source of the shards that `spec` names, or of those in its `split`. Their names tell their format."""
    locations = _Finder(limits, storage_options, split).find(spec)
    kinds = {format_of(location): location for location in locations}
    if len(kinds) > 1:
        first, second, *_ = map(label_of, kinds.values())
        raise ConfigError(f"{first} and {second} are of different formats. Give each format a source of its own.")
    [source] = kinds
    if issubclass(source, RowSource):
        return source(locations, storage_options, mapping)
    return source(locations, storage_options)


class _Finder:
    def __init__(self, limits: Limits, storage_options: Mapping[str, Any] | None, split: str | None) -> None:
        self._limits, self._storage_options, self._split = limits, storage_options, split
        self._reading = ReadContext(limits)
        self._splits: dict[str, dict[str, dict[str, int | None]] | None] = {}
        self._datasets = DatasetFolders(self._reading, storage_options)
        #: The files that a `DatasetDict` has in the wanted split.
        self._chosen: set[str] = set()

    def find(self, spec: ShardSpec) -> list[str]:
        locations: list[str] = []
        for pattern in patterns_of(spec):
            found, is_searched = self._from_info(pattern), False
            if found is None:
                found, is_searched = self._expanded(pattern)
            if self._is_list(found[0]):
                found = [location for each in found for location in self._from_list(each)]
            locations += self._of_one_split(found) if is_searched and not self._split else found
            if len(locations) > self._limits.shards:
                raise ConfigError(self._limits.exceeded("shards", f"They name {len(locations):,} shards") + ".")
        if not locations:
            raise ConfigError("No shards were given. Pass a pattern such as '/data/{00000..00099}.tar', or a folder.")
        return self._of_one_split(locations) if self._split else locations

    def _expanded(self, pattern: str) -> tuple[list[str], bool]:
        """The pattern's files, and whether they were searched for, and so may be of several splits."""
        try:
            found = expand_patterns([pattern], self._limits, self._storage_options)
        except ConfigError:
            # A `DatasetDict` has only folders, and a web server lists none.
            is_remote = scheme_of(pattern) not in ("file", "pipe")
            is_folder = {"*", "{"}.isdisjoint(pattern) if is_remote else os.path.isdir(pattern)
            if is_folder and (saved := self._datasets.saved(_absolute(pattern), self._split)):
                self._chosen.update(saved)
                return saved, False
            raise
        if not _is_search(pattern, found):
            return found, False
        return [each for each in found if not is_derived(each)] or found, True

    def _from_info(self, pattern: str) -> list[str] | None:
        """For `_info.json` itself, and for a folder on a web server, which cannot be listed."""
        is_named = name_of(pattern) == INFO_FILE
        if not (is_named or (scheme_of(pattern) in ("http", "https") and not name_of(pattern))):
            return None
        anchor = _absolute(pattern)
        if not (splits := self._splits_beside(anchor)):
            if is_named:
                raise ConfigError(f"There is no {label_of(anchor)}, or it lists no splits. Check the path.")
            return None
        split = checks.choice("split", self._split or (TRAIN if len(splits) > 1 else next(iter(splits))), splits)
        return [locate(beside(anchor, ""), name) for name in splits[split]]

    def _is_list(self, location: str) -> bool:
        """A `.json` file lists shards if it holds texts, and is a shard if it holds records."""
        name = "" if scheme_of(location) == "pipe" else name_of(location).lower()
        if name.endswith(".json"):
            with suppress(ShardError), closing(open_bytes(location, self._reading, self._storage_options)) as file:
                head = file.read(0, 256)
                return bool(_JSON_NAMES.match(head.decode(encoding_of(head), errors="ignore")))
        return name.endswith(_LIST_SUFFIXES)

    def _from_list(self, location: str) -> Iterator[str]:
        label = label_of(location)
        try:
            text = decode_text(read_small_file(location, self._reading, self._storage_options) or b"")
            lines = list(map(str, json.loads(text))) if _JSON_NAMES.match(text) else text.split("\n")
        except ValueError as error:
            raise ConfigError(f"{label} cannot be read ({error}). Save it as UTF-8, a shard on each line.") from None
        names = (line.strip("\ufeff \t\"'") for line in lines)
        entries = [(number, name) for number, name in enumerate(names, 1) if name and not name.startswith("#")]
        if not entries:
            raise ConfigError(f"{label} is missing or empty. It should list shards, one on each line.")
        for number, line in entries:
            if not re.search(r"\.(tar|tgz|tzst|parquet|jsonl?|ndjson|[ct]sv|arrow|feather)\b", line, re.IGNORECASE):
                raise ConfigError(
                    f"{label} is taken for a list of shards, but line {number} is {label_of(line)!r:.60}. "
                    "Text to train on must be in JSONL, CSV, Parquet or tars."
                )
            if scheme_of(line) == "pipe":  # A list is data, which must not be able to run a command.
                raise ConfigError(f"{label}, line {number} is a pipe: command. Put commands in the config itself.")
            pattern = line.replace("\\", "/")
            for name in expand_braces(pattern, self._limits) if "{" in pattern else [pattern]:
                shard = name if "://" in name else locate(beside(location, ""), name)
                if scheme_of(shard) == "file" and scheme_of(location) != "file":
                    raise ConfigError(f"{label}, line {number} names a local file. Only a local list may do that.")
                is_plain = "*" not in name and not name.startswith("file:")
                yield from [shard] if is_plain else expand_shards(shard, self._limits, self._storage_options)

    def _of_one_split(self, locations: list[str]) -> list[str]:
        """The shards of the source's `split`. Without one, those of `train` and those that belong to no split."""
        by_path = splits_by_path(list(map(label_of, locations)), self._split)
        splits = [named if (own := self._recorded(each)) is None else own for each, named in zip(locations, by_path)]
        found = sorted(set().union(*splits))
        split = self._split or TRAIN
        if not self._split and all(each == splits[0] for each in splits):
            return locations
        if split not in found:
            others = f"Its splits are {', '.join(found)}" if found else f"Neither {INFO_FILE} nor the names give any"
            raise ConfigError(
                f"{label_of(locations[0])} and the other shards have no split {split!r}. {others}. "
                "Set the source's 'split', or name the shards themselves."
            )
        chosen = [location for location, each in zip(locations, splits) if split in each or not (each or self._split)]
        logger.info(f"Split {split!r} has {len(chosen):,} of {len(locations):,} shards, first {label_of(chosen[0])}.")
        return chosen

    def _recorded(self, location: str) -> Splits | None:
        """The splits that `_info.json` or `datasets` lists it in. None if there is no such file."""
        if location in self._chosen:
            return Splits([self._split or TRAIN])
        if not (splits := self._splits_beside(location)):
            return self._datasets.cached_splits(location)
        return Splits(split for split, names in splits.items() if name_of(location) in names)

    def _splits_beside(self, location: str) -> dict[str, dict[str, int | None]] | None:
        if (folder := beside(label_of(location), "")) not in self._splits:
            self._splits[folder] = recorded_splits(location, self._reading, self._storage_options)
        return self._splits[folder]


def _absolute(pattern: str) -> str:
    return os.path.abspath(pattern) if scheme_of(pattern) == "file" else pattern


def _is_search(pattern: str, found: list[str]) -> bool:
    """A folder or a glob, as opposed to shards that were each named."""
    if scheme_of(pattern) in ("pipe", "http", "https"):
        return False
    return (
        has_wildcard(pattern) or os.path.isdir(pattern) or os.path.splitext(pattern)[1] != os.path.splitext(found[0])[1]
    )
