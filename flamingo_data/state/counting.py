"""Finds the number of samples in each block: from recorded sizes, from the count cache, or by reading."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from flamingo_data import __version__
from flamingo_data.common.digests import digest
from flamingo_data.errors import ShardError
from flamingo_data.sources.blocks import ShardErrorArgs, count_block, error_args
from flamingo_data.sources.source import Source
from flamingo_data.state.count_cache import CountCache
from flamingo_data.state.probing import THREADS, ProbeRequest, ShardProber
from flamingo_data.stores.streams import ReadContext


class _Recorded(NamedTuple):
    counts: Sequence[int | None]
    error: ShardErrorArgs | None = None


class _Counted(NamedTuple):
    """The counts of some consecutive blocks of one shard."""

    counts: Sequence[int]
    #: Their key in the count cache; empty if the shard has no version.
    key: str
    error: ShardErrorArgs | None


def recorded_counts(source: Source, prober: ShardProber) -> dict[int, int]:
    """The sample counts that are recorded beside the shards, by shard. Shards without one are left out."""
    if source.counts_from_footers:
        return {}
    [found] = prober.together(_Recorded, _recorded, [ProbeRequest(source, 0)])
    return {shard: count for shard, count in enumerate(found.counts) if count is not None}


def count_blocks(source: Source, parts: Mapping[int, int], prober: ShardProber) -> dict[int, list[int]]:
    """Count the samples in each block.

    `parts` maps a shard to its number of blocks, or to 0 if it is read whole. In a damaged shard, the samples before
    the damage count.
    """
    if not parts:
        return {}
    # A few large shards must still give work to every thread of every rank.
    runs_per_shard = -(-THREADS * prober.exchange.size // len(parts))
    wanted = [
        ProbeRequest(source, shard, (run, blocks))
        for shard, blocks in parts.items()
        for run in _runs(blocks or 1, runs_per_shard)
    ]
    kept = CountCache(source.label(0))
    found = prober.together(_Counted, partial(_counted, kept.read()), wanted)
    by_shard: dict[int, list[_Counted]] = {shard: [] for shard in parts}
    for request, run in zip(wanted, found):
        by_shard[request.shard].append(run)
    counts, valid = {}, {}
    for shard, runs in by_shard.items():
        counts[shard] = [count for run in runs for count in run.counts]
        if runs[0].key and all(run.key == runs[0].key and not run.error for run in runs):
            valid[runs[0].key] = counts[shard]
    kept.add(valid)
    return counts


def _runs(blocks: int, most: int) -> list[range]:
    runs = min(blocks, most)
    return [range(blocks * run // runs, blocks * (run + 1) // runs) for run in range(runs)]


def _recorded(source: Source, _: int, reading: ReadContext) -> _Recorded:
    return _Recorded(source.recorded_counts(reading))


def _counted(
    kept: Mapping[str, Sequence[int]], source: Source, shard: int, run: range, parts: int, reading: ReadContext
) -> _Counted:
    try:
        version = source.version(shard, reading)
    except ShardError as error:
        return _Counted([0] * len(run), "", error_args(error, source, shard))
    bounds = reading.limits.member_bytes, reading.limits.header_bytes, reading.limits.text_bytes
    key = digest([__version__, type(source).__name__, version, parts, bounds], 16) if version else ""
    if len(known := kept.get(key, ())) == (parts or 1):
        return _Counted(known[run.start : run.stop], key, None)
    counts, errors = zip(*(count_block(source, shard, part, parts, reading) for part in run))
    return _Counted(counts, key, next(filter(None, errors), None))
