"""Counts the samples of shards and lists what is wrong with them. No sample is decoded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from typing import Any, Callable, NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.common.processes import default_workers, map_in_pool, map_in_processes
from flamingo_data.errors import ShardError, Skip, StoreError
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.patterns import ShardSpec
from flamingo_data.sources.source import FileSource, Source
from flamingo_data.stores.locations import scheme_of
from flamingo_data.stores.streams import ReadContext

PROBLEM_KINDS = (
    "missing",
    "empty",
    "damaged",
    "unsorted",
    "unreadable",
    "bad_samples",
    "repeated",
    "wrong_size",
    "unfinished",
)
_REMOTE_READERS = 16


class Problem(NamedTuple):
    kind: str
    #: Usually a shard.
    where: str
    detail: str


@dataclass
class ShardCount:
    """What reading one shard's headers found."""

    shard: int
    #: Whole samples, also those before an error.
    samples: int = 0
    bytes: int = 0
    #: Samples by their members' suffixes, such as `jpg+txt`.
    layouts: Counter[str] = field(default_factory=Counter)
    problem: Problem | None = None
    #: Of every key and size, and of the first sample's bytes.
    digest: str = ""


@dataclass
class Survey:
    """The counts and problems of one source's shards."""

    #: In the order of the shards. A repeated shard counts each time, as a loader would read it.
    counts: list[ShardCount]
    problems: list[Problem]

    @property
    def samples(self) -> int:
        return sum(count.samples for count in self.counts)


def survey_shards(
    shards: Source | ShardSpec,
    *,
    workers: int | None = None,
    limits: Limits | None = None,
    storage_options: Mapping[str, Any] | None = None,
    on_shards: Callable[[int], object] = lambda count: None,
) -> Survey:
    """Read every shard once. An error in a shard is listed; a store that cannot be reached raises `StoreError`."""
    limits = limits or Limits()
    if not isinstance(shards, Source):
        shards = open_shards(shards, limits, storage_options)
    first_mentions = _first_mentions(shards)
    counts: dict[int, ShardCount] = {}
    mentions = Counter(first_mentions)
    with closing(_count_all(shards, list(mentions), workers, limits)) as results:
        for count in results:
            counts[count.shard] = count
            on_shards(mentions[count.shard])

    # Only shards that look alike from their headers are read in full.
    looks = Counter(count.digest for count in counts.values() if count.samples)
    suspects = [shard for shard in mentions if looks[counts[shard].digest] > 1]
    contents = {count.shard: count.digest for count in _count_all(shards, suspects, workers, limits, every_byte=True)}

    problems = []
    owners: dict[str, int] = {}
    for shard in mentions:
        count, label = counts[shard], shards.label(shard)
        problems += [count.problem] if count.problem else []
        if mentions[shard] > 1:
            problems.append(Problem("repeated", label, f"it is listed {mentions[shard]} times"))
        if shard in contents and (owner := owners.setdefault(contents[shard], shard)) != shard:
            problems.append(Problem("repeated", label, f"it holds the same samples as {shards.label(owner)}"))
    return Survey([counts[first] for first in first_mentions], problems)


def _first_mentions(shards: Source) -> list[int]:
    if not isinstance(shards, FileSource):
        return list(range(len(shards)))
    seen: dict[str, int] = {}
    return [seen.setdefault(location, shard) for shard, location in enumerate(shards.locations)]


def _is_local(shards: Source, shard: int) -> bool:
    return isinstance(shards, FileSource) and scheme_of(shards.locations[shard]) == "file"


def _count_all(
    shards: Source, numbers: list[int], workers: int | None, limits: Limits, every_byte: bool = False
) -> Generator[ShardCount, None, None]:
    # Local headers are bound by the GIL. Remote shards are bound by waiting, and their clients do not survive a fork.
    if all(_is_local(shards, shard) for shard in numbers):
        workers = min(workers or default_workers(), len(numbers))
        yield from map_in_processes(partial(_count_local, shards, limits, every_byte), numbers, workers)
        return
    reading, workers = ReadContext(limits), workers or _REMOTE_READERS
    with ThreadPoolExecutor(workers) as pool:
        try:
            yield from map_in_pool(pool, partial(_count, shards, reading, every_byte), numbers, ahead=workers)
        finally:
            reading.cancelled.set()


def _count_local(shards: Source, limits: Limits, every_byte: bool, shard: int) -> ShardCount:
    return _count(shards, ReadContext(limits), every_byte, shard)


def _count(shards: Source, reading: ReadContext, every_byte: bool, shard: int) -> ShardCount:
    count, digest, label = ShardCount(shard), blake2b(digest_size=16), shards.label(shard)
    layouts: Counter[tuple[str, ...]] = Counter()
    bad_samples, first_bad = 0, ""
    try:
        with closing(shards.read(shard, 0, reading)) as records:
            for record in records:
                if reading.cancelled.is_set():
                    break
                if record.problem and record.problem.reason == "truncated_sample":
                    continue  # The shard's own error follows.
                if record.problem:
                    bad_samples, first_bad = bad_samples + 1, first_bad or f"{record.key} ({record.problem})"
                elif every_byte or not layouts:
                    with suppress(Skip):
                        for suffix, data in sorted(record.read().items()):
                            digest.update(suffix.encode(errors="surrogatepass") + data)
                count.bytes += record.size
                layouts[tuple(record.members)] += 1
                digest.update(f"{record.key} {record.size} ".encode(errors="surrogatepass"))
    except ShardError as error:
        count.problem = Problem(error.reason, label, error.detail)
    except StoreError as error:
        if not _is_local(shards, shard):  # Every other shard would wait as long for the same answer.
            raise
        count.problem = Problem("unreadable", label, str(error))
    if bad_samples and not count.problem:
        count.problem = Problem("bad_samples", label, f"{bad_samples:,} cannot be used, first {first_bad}")
    for suffixes, samples in layouts.items():
        count.layouts["+".join(sorted(suffixes))] += samples
    count.samples, count.digest = sum(layouts.values()), digest.hexdigest()
    return count
