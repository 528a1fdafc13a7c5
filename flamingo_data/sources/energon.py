"""A folder prepared for Megatron-Energon: tars, and `.nv-meta` to say which of them form a split."""

from __future__ import annotations

import json
import os
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any, Protocol

import yaml

from flamingo_data.common import checks
from flamingo_data.common.digests import digest
from flamingo_data.common.files import decode_text
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.patterns import expand_braces
from flamingo_data.sources.records import Members, Record
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.locations import beside, label_of, scheme_of
from flamingo_data.stores.opening import read_small_file
from flamingo_data.stores.streams import ReadContext


class Translation(Protocol):
    """Turns a sample's members into those that tasks read, or raises `Skip`. A text names a stored member."""

    def __call__(self, key: str, members: Mapping[str, bytes], limits: Limits) -> Mapping[str, bytes | str]: ...

    def fingerprint(self) -> str: ...


class _TranslatedRecord(Record):
    """It is translated only when a worker reads it."""

    def __init__(self, record: Record, translation: Translation, limits: Limits) -> None:
        super().__init__(record.key, record.offset, record.members, record.size, record.problem, record.origin)
        self._translation, self._limits = translation, limits

    def __reduce__(self) -> tuple[Any, ...]:
        return _TranslatedRecord, (Record(*super().__reduce__()[1]), self._translation, self._limits)

    def read(self) -> Members:
        layout = self._translation(self.key, super().read(), self._limits).items()
        return Members({name: self.members[it] if isinstance(it, str) else it for name, it in layout}, self.origin)


class EnergonFolder:
    def __init__(self, location: str, limits: Limits, storage_options: Mapping[str, Any] | None = None) -> None:
        scheme = scheme_of(location)
        if scheme == "pipe":
            raise ConfigError("An Energon folder cannot be read through a pipe. Give its path or its URL.")
        if scheme == "file":
            location = os.path.abspath(os.path.expanduser(location))
        path, mark, query = location.partition("?") if scheme in ("http", "https") else (location, "", "")
        if path.endswith((".yaml", ".yml", ".jsonl")):
            raise ConfigError(
                f"{label_of(location)} is a file. Name the folder that holds .nv-meta; "
                "for a metadataset, give each of its folders as a source with a weight."
            )
        self._anchor = f"{path.rstrip('/')}/.nv-meta{mark}{query}"
        self.limits, self.storage_options = limits, storage_options

    def location(self, name: str) -> str:
        return beside(self._anchor, name)

    def label(self, name: str) -> str:
        return label_of(self.location(f".nv-meta/{name}"))

    def text(self, name: str) -> str | None:
        """A file in `.nv-meta`, if it exists."""
        data = read_small_file(self.location(f".nv-meta/{name}"), ReadContext(self.limits), self.storage_options)
        try:
            return None if data is None else decode_text(data)
        except UnicodeDecodeError as error:
            raise ConfigError(f"{self.label(name)} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None

    def settings(self, *names: str) -> dict[str, Any] | None:
        """The first of these YAML or JSON files that exists."""
        for name in names:
            if (text := self.text(name)) is not None:
                try:
                    value = json.loads(text) if name.endswith(".json") else yaml.safe_load(text)
                except (ValueError, yaml.YAMLError, RecursionError) as error:
                    raise ConfigError(f"{self.label(name)} cannot be parsed: {error}") from None
                if not isinstance(value, dict):
                    raise ConfigError(f"{self.label(name)} must hold a mapping of keys to values.")
                return value
        return None

    def required_settings(self, *names: str) -> dict[str, Any]:
        settings = self.settings(*names)
        if settings is None:
            raise ConfigError(
                f"There is no {self.label(names[0])}. Name a folder that 'energon prepare' has run on, "
                "or give plain tars as 'shards'."
            )
        return settings


class EnergonSource(TarSource):
    """One split. Excluded samples are no part of it, so they are not read as skips."""

    def __init__(self, folder: EnergonFolder, split: str, split_file: str | None, translation: Translation) -> None:
        files = [split_file] if split_file else ["split.yaml", "split.json"]
        settings, where = folder.required_settings(*files), folder.label(files[0])
        parts = settings.get("split_parts")
        if not isinstance(parts, dict):
            raise ConfigError(f"{where} needs split_parts, which maps each split to a list of shards.")
        parts = {str(name): shards for name, shards in parts.items()}
        listed = _names(parts[checks.choice("split", split, parts)], f"split_parts.{split} in {where}", folder.limits)
        excluded = set(_names(settings.get("exclude"), f"exclude in {where}", folder.limits))

        self._folder, self._translation = folder, translation
        if excluded:
            others = (_names(each, f"split_parts in {where}", folder.limits) for each in parts.values())
            _check_exclusions(excluded, set(self._shard_counts()).union(*others), where)

        self._names = [name for name in listed if name not in excluded]
        if not self._names:
            raise ConfigError(f"Split {split!r} in {where} has no shards, or only excluded ones. Choose another split.")
        self._excluded_keys = _keys_by_shard(excluded, set(self._names))
        super().__init__([folder.location(name) for name in self._names], folder.storage_options)

    def fingerprint(self) -> str:
        exclusions = sorted((name, sorted(keys)) for name, keys in self._excluded_keys.items())
        return f"{len(self)}:{digest([self._names, exclusions, self._translation.fingerprint()])}"

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        return self._translated(shard, super().read(shard, offset, reading), reading)

    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        return self._translated(shard, super().scan(shard, start, end, reading), reading)

    def _translated(
        self, shard: int, records: Generator[Record, None, None], reading: ReadContext
    ) -> Generator[Record, None, None]:
        excluded = self._excluded_keys.get(self._names[shard])
        with closing(records):
            for record in records:
                if not excluded or excluded.isdisjoint((record.key, record.key.removeprefix("./"))):
                    yield _TranslatedRecord(record, self._translation, reading.limits)

    def count_samples(self, reading: ReadContext) -> int | None:
        counts = self.recorded_counts(reading)
        return None if None in counts else sum(filter(None, counts))

    def recorded_counts(self, reading: ReadContext) -> list[int | None]:
        counts = self._shard_counts()
        return [
            max(0, counts[name] - len(self._excluded_keys.get(name, ()))) if isinstance(counts.get(name), int) else None
            for name in self._names
        ]

    def _shard_counts(self) -> dict[str, Any]:
        counts = (self._folder.settings(".info.json", ".info.yaml") or {}).get("shard_counts")
        return counts if isinstance(counts, dict) else {}

    def version(self, shard: int, reading: ReadContext) -> object:
        version = super().version(shard, reading)
        return version and (version, sorted(self._excluded_keys.get(self._names[shard], ())))


def _names(patterns: Any, where: str, limits: Limits) -> list[str]:
    if not (isinstance(patterns or [], list) and all(isinstance(pattern, str) for pattern in patterns or [])):
        raise ConfigError(f"{where} must be a list of names.")
    names: list[str] = []
    for pattern in patterns or []:
        names += expand_braces(pattern, limits, already=len(names)) if "{" in pattern else [pattern]
    return names


def _check_exclusions(excluded: set[str], shards: set[str], where: str) -> None:
    """One that is misspelt would remove nothing, and it may be a takedown. Some may name shards that are gone."""
    file_names, is_any_known = {name.rpartition("/")[2] for name in shards}, False
    for name in sorted(excluded):
        keys = [key for own in _keys_by_shard({name}, shards).values() for key in own]
        if name in shards or any("." not in key.rpartition("/")[2] for key in keys):
            is_any_known = True
        elif ".tar/" not in f"{name}/" or not file_names.isdisjoint(name.split("/")):
            break
    else:
        if is_any_known:
            return
    raise ConfigError(
        f"exclude in {where} has {name!r}, which can match no sample. Write SHARD or SHARD/KEY, with the shard as "
        f"split_parts has it, such as {min(shards, default='00000.tar')!r}, and the key without a suffix."
    )


def _keys_by_shard(excluded: set[str], shards: set[str]) -> dict[str, set[str]]:
    """An exclusion is `SHARD/KEY`, and both of those may hold slashes."""
    keys: dict[str, set[str]] = {}
    for name in excluded:
        for slash in (place for place, character in enumerate(name) if character == "/"):
            if name[:slash] in shards:
                keys.setdefault(name[:slash], set()).add(name[slash + 1 :])
    return keys
