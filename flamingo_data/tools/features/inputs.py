"""Tells whether an input shard is still what an output shard was made from, wherever it lies now."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Optional

from xxhash import xxh3_64_intdigest

from flamingo_data.common.digests import digest, sampled_digest
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ShardError, Skip
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.manifest import LocalPath, ManifestSource
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import FileSource, Source
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.locations import name_of, scheme_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ObjectFacts, ReadContext

#: A range of an input shard for `Source.scan`, or None for all of it.
Span = Optional[tuple[int, int]]

_THREADS = 8


class Fingerprint(NamedTuple):
    """A receipt holds these, joined by slashes. Those of release 0.1 end after the second."""

    #: Of a tar's name, or of the rows and their clips' sizes.
    name: str
    #: Of a megabyte of a tar on a disk.
    excerpt: str = ""
    #: The `checksum` of all records.
    content: str = ""
    #: Of the files' sizes and times or ETags, if all have them. While it stays the same, nothing need be read.
    versions: str = ""

    @classmethod
    def parse(cls, text: str) -> Fingerprint:
        return cls(*text.split("/"))

    def __str__(self) -> str:
        return "/".join(self)


@dataclass(frozen=True)
class Inputs:
    source: Source
    limits: Limits

    def records(self, shard: int, span: Span) -> Generator[Record, None, None]:
        reading = ReadContext(self.limits)
        return self.source.scan(shard, *span, reading) if span else self.source.read(shard, 0, reading)

    def outline(self, shard: int) -> Fingerprint:
        """What is quick to find, and the same on every machine."""
        if isinstance(self.source, TarSource):
            location = self.source.locations[shard]
            return Fingerprint(digest(name_of(location)), sampled_digest(location) if os.path.isfile(location) else "")
        rows = []
        for record in self.records(shard, None):
            sizes = [os.path.getsize(member) for member in record.members.values() if isinstance(member, LocalPath)]
            rows.append((record.key, record.members.get("json"), sizes, record.problem and record.problem.reason))
        return Fingerprint(digest(rows))

    def look(self, shard: int) -> Fingerprint:
        """All but the content. Look before reading that, so that a change in between shows in the next run."""
        locations = [self.source.locations[shard]] if isinstance(self.source, FileSource) else []
        if not isinstance(self.source, TarSource):
            locations += [location for record in self.records(shard, None) for location in _files_of(record)]
        with ThreadPoolExecutor(_THREADS) as pool:
            versions = list(pool.map(self._version, locations))
        return self.outline(shard)._replace(versions="" if None in versions else digest(versions))

    def content(self, shard: int, span: Span = None) -> str:
        """Reads all of it. May raise `ShardError`."""
        checksums: list[int] = []
        with ThreadPoolExecutor(_THREADS) as pool, closing(self.records(shard, span)) as records:
            while some := list(islice(records, _THREADS)):
                checksums += pool.map(fetch_and_sum, some)
        return checksum(checksums)

    def if_unchanged(self, shard: int, then: Fingerprint) -> Fingerprint | None:
        """The shard's present fingerprint, or None if it has changed. One that was deleted is known by its name."""
        now = self.look(shard)
        if now.name != then.name or (now.excerpt and then.excerpt and now.excerpt != then.excerpt):
            return None
        if now.versions and now.versions == then.versions:
            return then
        try:
            now = now._replace(content=self.content(shard))
        except ShardError as error:
            return then if error.reason == "missing" else None
        return now if then.content in ("", now.content) else None

    def _version(self, location: str) -> object:
        """None where nothing shows a change, as behind a pipe."""
        if scheme_of(location) == "pipe":
            return None
        facts = ObjectFacts()
        options = self.source.storage_options if isinstance(self.source, (FileSource, ManifestSource)) else None
        try:
            with closing(open_bytes(location, ReadContext(self.limits), options, facts)) as file:
                file.size()
        except ShardError as error:
            return error.reason
        return facts.version if any(mark is not None for mark in facts.change_marks) else None


def _files_of(record: Record) -> Iterator[str]:
    """The locations of a row's files, or of the archives that hold them."""
    for member in record.members.values():
        if isinstance(member, LocalPath):
            yield os.fsdecode(member)
        elif isinstance(member, str) and isinstance(record.origin, LooseFiles):
            yield from record.origin.locations_of(member)


def fetch_and_sum(record: Record) -> int:
    """A checksum of a record's key and members. What is fetched for it stays in the record, so it is fetched once."""
    sums: dict[str, object] = {}
    for suffix, member in ({} if record.problem else record.members).items():
        with suppress(Skip):  # The task will meet the same error, and count it.
            if record.origin and not isinstance(member, bytes):
                member = record.members[suffix] = record.origin.fetch(member)
            sums[suffix] = sampled_digest(member.path()) if isinstance(member, LocalPath) else xxh3_64_intdigest(member)
    return int(digest((record.key, sorted(sums.items()), record.problem and record.problem.reason)), 16)


def checksum(parts: Iterable[int | str]) -> str:
    """Of records' checksums, or of spans'. It is a sum, so it does not depend on how a shard was shared out."""
    return f"{sum(part if isinstance(part, int) else int(part, 16) for part in parts) % 2**64:016x}"
