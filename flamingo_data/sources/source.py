"""The numbered shards of one data source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from hashlib import blake2b
from typing import Any

from flamingo_data.errors import ShardError
from flamingo_data.sources.records import Record, group_members
from flamingo_data.sources.sizes import total_samples
from flamingo_data.sources.tar import BLOCK, read_members
from flamingo_data.stores.gzipped import GZIP_MAGIC, GzipStream
from flamingo_data.stores.local import LocalFile
from flamingo_data.stores.locations import TAR_SUFFIXES, label_of, name_of, scheme_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ReadContext


class Source(ABC):
    """Anything that can be read as numbered runs of records. It is pickled to reach the worker process."""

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
    def is_local(self, shard: int) -> bool:
        """Whether records are cheap to find in one process and use in another, since they carry no large member."""

    def count_samples(self, reading: ReadContext) -> int | None:
        """The number of records, if it is known without reading them."""
        return None


class TarSource(Source):
    def __init__(self, locations: Sequence[str], storage_options: Mapping[str, Any] | None = None) -> None:
        self.locations, self.storage_options = locations, storage_options

    def __len__(self) -> int:
        return len(self.locations)

    def label(self, shard: int) -> str:
        location = self.locations[shard]
        label = label_of(location)
        # Faults are counted by label, so two shards must not share one because of what it hides.
        is_clear = label == location or (scheme_of(location) != "pipe" and label.endswith(TAR_SUFFIXES))
        return label if is_clear else f"{label} (number {shard})"

    def fingerprint(self) -> str:
        names = "\n".join(map(name_of, self.locations)).encode(errors="surrogatepass")
        return f"{len(self)}:{blake2b(names, digest_size=8).hexdigest()}"

    def is_local(self, shard: int) -> bool:
        return scheme_of(self.locations[shard]) == "file" and not self.locations[shard].endswith((".gz", ".tgz"))

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        try:
            with closing(open_bytes(self.locations[shard], reading, self.storage_options)) as source:
                head = source.read(0, BLOCK)
                if head.startswith(GZIP_MAGIC):
                    source = GzipStream(source, head)
                    head = source.read(0, BLOCK)
                origin = source if isinstance(source, LocalFile) else None
                yield from group_members(read_members(source, head, offset, reading.limits), origin)
        except ShardError as error:
            raise ShardError(error.reason, error.detail, self.label(shard)) from None

    def count_samples(self, reading: ReadContext) -> int | None:
        return total_samples(self.locations, reading, self.storage_options)
