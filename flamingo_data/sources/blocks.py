"""A block's records, and the few measures of a source that cutting it into blocks takes."""

from __future__ import annotations

import statistics
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from hashlib import blake2b
from typing import NamedTuple

from flamingo_data.common.limits import MB
from flamingo_data.errors import ShardError, Skip
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.stores.locations import PIPE
from flamingo_data.stores.streams import ReadContext

# Every rank asks for these at the start, and stores count requests.
_MOST_SHARDS_ALL_SIZED = 512
_SHARDS_SIZED_OF_MANY = 32
_SHARDS_OPENED = 3
_MOST_HEAD_SAMPLES, _MOST_HEAD_BYTES = 8, MB // 8

#: The arguments of a `ShardError`, as plain data.
ShardErrorArgs = tuple[str, str, str]


class Probe(NamedTuple):
    """What one look at a shard shows."""

    #: 0 if it cannot be read, and None if it can only be read from its start.
    length: int | None
    #: Of its first sample; empty if that was not read.
    digest: str = ""
    #: For each of its first samples, the length that it takes up, and the bytes that one usually has.
    samples: tuple[tuple[int, float], ...] = ()
    grain: int = 1
    error: ShardErrorArgs | None = None
    #: The size of its file, if it has no `length`.
    stored_bytes: int | None = None


def read_block(
    source: Source, shard: int, part: int, parts: int, reading: ReadContext
) -> Generator[Record, None, None]:
    """A shard that turns out to be readable only from its start belongs to its first block."""
    size = source.size(shard, reading) if parts else None
    if size is not None:
        yield from source.scan(shard, size * part // parts, size * (part + 1) // parts, reading)
    elif not part:
        yield from source.read(shard, 0, reading)


def count_block(
    source: Source, shard: int, part: int, parts: int, reading: ReadContext
) -> tuple[int, ShardErrorArgs | None]:
    """How many records a block has, and the fault that ended it, if any. Those before the fault count too."""
    records = 0
    try:
        if (parts or source.counts_from_footers) and (size := source.size(shard, reading)) is not None:
            count = source.count if source.counts_from_footers else source.indexed_count
            start, end = (size * each // (parts or 1) for each in (part, part + 1))
            if (known := count(shard, start, end, reading)) is not None:
                return known, None
        for _ in read_block(source, shard, part, parts, reading):
            records += 1
    except ShardError as error:
        return records, error_args(error, source, shard)
    return records, None


def error_args(error: ShardError, source: Source, shard: int) -> ShardErrorArgs:
    return error.reason, error.detail, source.label(shard)


def shards_to_probe(source: Source) -> dict[int, bool]:
    """The shards to measure, each with whether to read its first samples too.

    A pipe is left alone, since its command may work only once.
    """
    count = len(source)
    if source.label(0).startswith(PIPE):
        return {}
    sized = _spread(count, count if count <= _MOST_SHARDS_ALL_SIZED else _SHARDS_SIZED_OF_MANY)
    opened = {sized[place] for place in _spread(len(sized), _SHARDS_OPENED)}
    return {shard: shard in opened for shard in sized}


def probe(source: Source, shard: int, opens: bool, reading: ReadContext) -> Probe:
    length: int | None = 0
    head: list[Record] = []
    failure = stored_bytes = None
    if source.label(shard).startswith(PIPE):
        return Probe(None)
    try:
        length = source.size(shard, reading)
        if length is None:
            stored_bytes = source.stored_bytes(shard, reading)
        if opens:
            with closing(source.read(shard, 0, reading)) as records:
                for record in records:
                    head.append(record)
                    if len(head) > _MOST_HEAD_SAMPLES or sum(each.size for each in head) > _MOST_HEAD_BYTES:
                        break
    except ShardError as error:
        failure = error_args(error, source, shard)
    found = Probe(length, error=failure, stored_bytes=stored_bytes)
    try:  # The samples before a fault are as telling as any.
        if length and head:
            ends = [record.offset for record in head[1:]] or [min(length, source.length_of(head[0]))]
            size = max(source.mean_bytes(shard, reading), statistics.fmean(record.size for record in head[: len(ends)]))
            samples = tuple((end - record.offset, size) for record, end in zip(head, ends))
            found = found._replace(samples=samples, grain=source.grain(shard, reading))
        return found._replace(digest=_first_digest(source, shard, head[0], reading)) if head else found
    except ShardError as error:
        # Columns that the task leaves alone may be damaged without harm.
        return (
            found
            if found.samples and error.reason == "damaged"
            else found._replace(error=error_args(error, source, shard))
        )


def typical_sample(probes: Mapping[int, Probe]) -> tuple[float, float] | None:
    """The mean length that a sample takes up in its shard, and its mean bytes. None if no sample was seen."""
    samples = [sample for each in probes.values() for sample in each.samples]
    if not samples:
        return None
    length, size = (max(1.0, statistics.fmean(column)) for column in zip(*samples))
    return length, size


def _spread(count: int, most: int) -> list[int]:
    return sorted({(2 * step + 1) * count // (2 * most) for step in range(most)})


def _first_digest(source: Source, shard: int, first: Record, reading: ReadContext) -> str:
    """A hash of a shard's first sample, by which a resume knows the data. Filters and limits must not change it."""
    with suppress(Skip):
        if (whole := source.for_digest()) is not source:
            with closing(whole.read(shard, 0, reading)) as records:
                first = next(records)
        if not first.problem:  # A member past a limit is left out.
            members, state = first.read(), blake2b(first.key.encode(errors="surrogatepass"), digest_size=4)
            # A manifest's row and its clip's path change when the data moves.
            for suffix in sorted(set(members) - {"json", "path"}) or sorted(set(members) - {"path"}):
                state.update(members[suffix])
            return state.hexdigest()
    return ""
