"""The numbered shards of one data source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from hashlib import blake2b
from typing import Any

from flamingo_data.common.digests import digest
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.patterns import ARROW_SUFFIXES, CSV_SUFFIXES, JSON_SUFFIXES
from flamingo_data.sources.records import Record
from flamingo_data.sources.sizes import samples_by_shard, total_samples
from flamingo_data.stores.gzipped import GZIP_MAGIC, GzipStream
from flamingo_data.stores.health_checks import HealthChecks
from flamingo_data.stores.locations import PIPE, TAR_SUFFIXES, label_of, name_of, scheme_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ByteSource, ObjectFacts, ReadContext
from flamingo_data.stores.zstd import ZSTD_MAGICS, ZstdStream

_KNOWN_SUFFIXES = (*TAR_SUFFIXES, *JSON_SUFFIXES, *CSV_SUFFIXES, *ARROW_SUFFIXES, ".parquet")


class Source(ABC):
    """Anything that can be read as numbered runs of records. It is pickled to reach the worker process."""

    #: Whether `count` is exact and reads no records.
    counts_from_footers = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def label(self, shard: int) -> str:
        """The shard as messages show it, without credentials."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A short text that changes when the order of records does, but not when the data moves."""

    @abstractmethod
    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        """Yield records from `offset`, which is 0 or a record's own. A fault raises `ShardError` after the rest."""

    @abstractmethod
    def size(self, shard: int, reading: ReadContext) -> int | None:
        """The length that `scan` divides, in the unit of its records' offsets. May raise `ShardError`.

        None if it can only be read from its start.
        """

    @abstractmethod
    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        """Yield the records that a range owns. Ranges that tile the size give each record, and a fault, once."""

    @abstractmethod
    def is_local(self, shard: int) -> bool:
        """Whether records are cheap to find in one process and use in another, since they carry no large member."""

    def is_remote(self, shard: int) -> bool:
        """Whether reading its records means downloading them."""
        return False

    def count_samples(self, reading: ReadContext) -> int | None:
        """The number of records, if it is known without reading them."""
        return None

    def recorded_counts(self, reading: ReadContext) -> list[int | None]:
        """Each shard's records, if a file beside it tells what only reading it through would. It may be wrong."""
        return [None] * len(self)

    def version(self, shard: int, reading: ReadContext) -> object:
        """Plain data that changes whenever its records do; None if its store does not tell. May raise `ShardError`."""
        return None

    def count(self, shard: int, start: int, end: int, reading: ReadContext) -> int:
        """The number of records that `scan` yields. May raise `ShardError`."""
        return sum(1 for _ in self.scan(shard, start, end, reading))

    def indexed_count(self, shard: int, start: int, end: int, reading: ReadContext) -> int | None:
        """The same, if an index tells it, and also that the range has no fault. Ask for the shard's `size` first."""
        return None

    def stored_bytes(self, shard: int, reading: ReadContext) -> int | None:
        """The size of its file, compressed or not, if the store tells. May raise `ShardError`."""
        return None

    def length_of(self, record: Record) -> int:
        """About how much of its shard's `size` a record takes up."""
        return max(1, record.size)

    def grain(self, shard: int, reading: ReadContext) -> int:
        """The shortest range that is worth a `scan` of its own, such as a row group."""
        return 1

    def mean_bytes(self, shard: int, reading: ReadContext) -> float:
        """What the shard's own summary gives as a record's size. Its first records may well be smaller."""
        return 0

    def with_every_column(self) -> Source:
        """The same shards, whose records also hold the columns that the task and the config do not ask for."""
        return self

    def for_digest(self) -> Source:
        """The same shards, with records that depend neither on the config nor on the release that reads them."""
        return self

    def paths(self) -> list[str]:
        """What tells each shard from the others when some are added or removed. They are saved, so hold no secret."""
        return [self.label(shard) for shard in range(len(self))]


class FileSource(Source):
    """Each shard is one file."""

    def __init__(self, locations: Sequence[str], storage_options: Mapping[str, Any] | None = None) -> None:
        self.locations, self.storage_options = locations, storage_options
        self._facts: dict[int, ObjectFacts] = {}
        self._health_checks = HealthChecks(locations)

    def __len__(self) -> int:
        return len(self.locations)

    def label(self, shard: int) -> str:
        location = self.locations[shard]
        label = label_of(location)
        # Faults are counted by label, so two shards must not share one because of what it hides.
        is_clear = label == location or (scheme_of(location) != "pipe" and label.endswith(_KNOWN_SUFFIXES))
        return label if is_clear else f"{label} (number {shard})"

    def fingerprint(self) -> str:
        names = "\n".join(map(name_of, self.locations)).encode(errors="surrogatepass")
        return f"{len(self)}:{blake2b(names, digest_size=8).hexdigest()}"

    def paths(self) -> list[str]:
        return [_path_of(location) for location in self.locations]

    def is_remote(self, shard: int) -> bool:
        return scheme_of(self.locations[shard]) != "file"

    def count_samples(self, reading: ReadContext) -> int | None:
        return total_samples(self.locations, reading, self.storage_options)

    def recorded_counts(self, reading: ReadContext) -> list[int | None]:
        return samples_by_shard(self.locations, reading, self.storage_options)

    def version(self, shard: int, reading: ReadContext) -> object:
        location, facts = self.locations[shard], ObjectFacts()
        if scheme_of(location) == "pipe":
            return None
        with self._open_bytes(shard, reading, facts) as source:
            source.size()
        return (label_of(location), facts.version) if any(facts.change_marks) else None

    def stored_bytes(self, shard: int, reading: ReadContext) -> int | None:
        with self._open_ranges(shard, reading) as source:
            return source.size()

    def _open_ranges(self, shard: int, reading: ReadContext) -> AbstractContextManager[ByteSource]:
        """Each read fetches only its own bytes, and all of them are of one version of the file."""
        return self._open_bytes(shard, reading, self._facts.setdefault(shard, ObjectFacts()))

    def _open_stream(self, shard: int, reading: ReadContext) -> AbstractContextManager[ByteSource]:
        return self._open_bytes(shard, reading, None)

    @contextmanager
    def _open_bytes(self, shard: int, reading: ReadContext, facts: ObjectFacts | None) -> Iterator[ByteSource]:
        try:
            opened = open_bytes(self.locations[shard], reading, self.storage_options, facts, self._health_checks)
            with closing(opened) as source:
                yield source
        except ShardError as error:
            raise ShardError(error.reason, error.detail, self.label(shard)) from None
        except ConfigError as error:
            raise ConfigError(f"Shard {self.label(shard)}: {error}") from None


def unpacked(source: ByteSource, head: bytes, head_bytes: int) -> tuple[ByteSource, bytes]:
    """A file's content and the first bytes of that. Its own first bytes, `head`, tell whether it is compressed."""
    if not head.startswith((GZIP_MAGIC, *ZSTD_MAGICS)):
        return source, head
    content = (GzipStream if head.startswith(GZIP_MAGIC) else ZstdStream)(source, head)
    return content, content.read(0, head_bytes)


def _path_of(location: str) -> str:
    if not location.startswith(PIPE):
        return location if location.startswith("/") else label_of(location)
    return digest(location) if (name := name_of(location)) == location else name
