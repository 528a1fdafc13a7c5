"""What the converters of tables and folders share: a run of entries, cut into shards of a fixed length."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Callable, NamedTuple

from flamingo_data.common.limits import MB
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.sources.rows.headers import TableRow
from flamingo_data.sources.rows.tables import Column, read_table
from flamingo_data.sources.rows.values import as_json
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.convert.conversion import Conversion, Job
from flamingo_data.tools.convert.images import File, ImageFolder
from flamingo_data.tools.convert.inputs import find_inputs
from flamingo_data.tools.writing.writer import RawSample

# A shard's entries are held in memory, with the images that their table holds.
_MOST_EMBEDDED_BYTES = 256 * MB


class Entry(NamedTuple):
    """One sample to be, before any of its files is opened."""

    key: str
    #: Where messages should point.
    place: str
    record: dict[str, Any]
    files: Sequence[File]


#: Called for each reading of the input.
Entries = Callable[[], Iterable[Entry]]
#: Makes an entry's members, or raises `Skip`.
Build = Callable[[Entry, ImageFolder, Stats], dict[str, bytes]]


@dataclass
class _Run(Job):
    name: str
    entries: list[Entry]
    images: ImageFolder
    build: Build

    def fingerprint(self) -> str:
        digest = blake2b(digest_size=16)
        for entry in self.entries:
            digest.update(as_json([entry.key, entry.record, [self._stamp(file) for file in entry.files]]))
        return digest.hexdigest()

    def _stamp(self, file: File) -> object:
        return blake2b(file, digest_size=16).hexdigest() if isinstance(file, bytes) else self.images.stamp(*file)

    def samples(self, stats: Stats) -> Iterator[RawSample]:
        for entry in self.entries:
            try:
                yield entry.key, self.build(entry, self.images, stats)
            except Skip as skip:
                stats.skip(skip, entry.place, "")


class Sharding(NamedTuple):
    """How entries are cut into shards. A skipped one leaves its shard shorter, so no shard depends on another."""

    samples_per_shard: int
    shuffle: bool

    def convert(self, name: str, entries: Entries, build: Build, images: ImageFolder) -> Conversion:
        _check_image_folder(entries(), images)

        def jobs() -> Iterator[Job]:
            ordered = sorted(entries(), key=_place_in_shuffle) if self.shuffle else entries()
            for number, run in enumerate(_runs(ordered, self.samples_per_shard)):
                yield _Run(f"{number:05d}.tar", run, images, build)

        return Conversion({"format": name, **self._asdict()}, jobs)


def _runs(entries: Iterable[Entry], length: int) -> Iterator[list[Entry]]:
    run: list[Entry] = []
    embedded = 0
    for entry in entries:
        run.append(entry)
        embedded += sum(len(file) for file in entry.files if isinstance(file, bytes))
        if len(run) == length or embedded >= _MOST_EMBEDDED_BYTES:
            yield run
            run, embedded = [], 0
    if run:
        yield run


def _check_image_folder(entries: Iterable[Entry], images: ImageFolder) -> None:
    """Refuse a wrong folder before any shard is written or replaced."""
    first_fault = ""
    for entry in entries:
        for file in filter(None, entry.files):
            try:
                if not isinstance(file, bytes):
                    images.find(*file)
                return
            except Skip as skip:
                first_fault = first_fault or f"{entry.place}: {skip.detail}"
    if first_fault:
        raise ConfigError(f"None of the images is in {images.path} ({first_fault:.400}). Check --image-dir.")


def find_tables(patterns: Sequence[str]) -> list[str]:
    tables, missing = find_inputs(patterns, (".csv", ".tsv", ".json", ".jsonl", ".parquet"))
    if missing:
        raise ConfigError(f"There is no table at {missing[0]}. Check the path.")
    return tables


def keyed_rows(tables: Sequence[str], required: Sequence[Column]) -> Iterator[tuple[str, TableRow]]:
    """A row's key is its number from 0, since neither the ids nor the images of public data sets are unique."""
    number = -1
    for number, row in enumerate(row for table in tables for row in read_table(table, required)):
        yield f"{number:09d}", row
    if number < 0:
        raise ConfigError(f"{tables[0]} has no rows. Is it the right file?")


def image_folder(tables: Sequence[str], image_dir: str | None, allow_outside: bool) -> ImageFolder:
    """By default, the tables' own folder."""
    homes = {os.path.dirname(os.path.abspath(table)) for table in tables}
    if len(homes) > 1 and not image_dir:
        raise ConfigError("The tables lie in different folders. Pass --image-dir, where their image paths start.")
    return ImageFolder(image_dir or homes.pop(), allow_outside)


def _place_in_shuffle(entry: Entry) -> bytes:
    return blake2b(entry.key.encode(), digest_size=8).digest()
