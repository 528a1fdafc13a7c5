"""Decides which shards are still to be made, has them made, and sums up."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Callable, NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, NoUsableDataError, StoreError
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.locations import scheme_of
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.features.extraction import Extraction
from flamingo_data.tools.features.inputs import Fingerprint, Span, checksum
from flamingo_data.tools.features.parts import Parts, remove_parts
from flamingo_data.tools.writing.output import OutputFolder, Progress
from flamingo_data.tools.writing.receipts import OF_A_CAPTION, OF_A_SHARD, Receipt, add_up, report

#: Runs a function over items, here or elsewhere, and yields the results in any order.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Generator[Any, None, None]]

# With more shards than this for each worker, whole ones keep all busy, and nothing need be written twice.
_SHARDS_PER_WORKER = 4
_PLANNING_THREADS = 8


class Executor(NamedTuple):
    """Where this rank's jobs run: in local processes, or on a Dask cluster."""

    map_items: Map
    #: Of this rank.
    workers: int
    rank: int
    ranks: int


class _ShardJob(NamedTuple):
    shard: int
    #: None for a whole shard.
    parts: Parts | None = None
    part: int = 0


def prepare(
    extraction: Extraction, folder: str, executor: Executor, *, overwrite: bool, progress: Progress
) -> dict[str, Any]:
    """Do this rank's share, which it knows without contact with the others, and report on the whole folder."""
    output, shards = OutputFolder(folder, extraction.settings()), range(len(extraction.source.shards))
    _refuse_own_input(extraction, output)
    if overwrite and output.path.exists():
        list(executor.map_items(partial(_try_one_sample, extraction, output.commits()), [shards]))
    output.claim(overwrite)
    names, spans = list(map(_name, shards)), _spans(extraction, executor)
    stride = max(1, executor.ranks // len(shards))
    shares = {
        shard: own
        for shard in shards
        if (own := range((executor.rank - shard * stride) % executor.ranks, len(spans[shard]), executor.ranks))
    }
    kept, written = _keep_what_fits(extraction, output, shares, overwrite), set()
    if missing := [shard for shard in shares if shard not in kept]:
        output.begin(names)
        jobs = [job for shard in missing for job in _jobs(extraction, output, shard, spans[shard], shares[shard])]
        results = executor.map_items(partial(_write, extraction, output), jobs)
        with progress(len(jobs)) as advance, closing(results):
            for shard, parts, _ in _while_usable(results, extraction.limits, has_samples=bool(kept)):
                advance(1)
                if parts is None or parts.join():
                    written.add(shard)
    finished = output.finish(names)
    if len(finished) == len(names):
        remove_parts(output)  # An earlier run may have split the work in another way.
    elif executor.ranks == 1:
        raise StoreError("The input changed while it was being encoded. Run the command again to encode what differs.")
    return {
        **report(output.path, finished, len(kept)),
        "written": len(written),
        "unfinished": len(names) - len(finished),  # Other ranks have these to go.
        "cut_captions": add_up(finished).losses(OF_A_CAPTION),
        "bad_inputs": add_up(finished).losses(OF_A_SHARD),
    }


def _spans(extraction: Extraction, executor: Executor) -> list[list[Span]]:
    """For each shard, what is dealt out as one job."""
    count = len(extraction.source.shards)
    if count > _SHARDS_PER_WORKER * executor.workers * executor.ranks:
        return [[None]] * count
    with ThreadPoolExecutor(_PLANNING_THREADS) as pool:
        return list(pool.map(extraction.spans, range(count)))


def _jobs(extraction: Extraction, output: OutputFolder, shard: int, spans: list[Span], own: range) -> list[_ShardJob]:
    if len(spans) == 1:
        return [_ShardJob(shard)]
    parts = Parts(output, _name(shard), extraction.inputs, shard, spans, extraction.settings())
    parts.claim(own)
    return [_ShardJob(shard, parts, part) for part in own]


def _while_usable(
    results: Iterable[tuple[_ShardJob, Receipt]], limits: Limits, has_samples: bool
) -> Iterator[_ShardJob]:
    in_a_row = add_up([])
    for job, receipt in results:
        yield job
        has_samples = has_samples or receipt.samples > 0
        in_a_row = add_up([] if receipt.samples else [in_a_row, receipt])
        limit = "skips_in_a_row" if has_samples else "skips_at_start"
        if (skips := sum(in_a_row.skipped.values())) > getattr(limits, limit):
            raise _unusable(limits.exceeded(limit, f"{skips:,} samples in a row were skipped"), in_a_row)


def _refuse_own_input(extraction: Extraction, output: OutputFolder) -> None:
    source = extraction.source.shards
    for folder in set(map(os.path.dirname, source.locations)) if isinstance(source, TarSource) else ():
        if scheme_of(folder) == "file" and os.path.realpath(folder) == os.path.realpath(output.path):
            raise ConfigError(f"{output.path} holds the input shards. Choose another output folder.")


def _keep_what_fits(extraction: Extraction, output: OutputFolder, own: Iterable[int], overwrite: bool) -> set[int]:
    """Return this rank's finished shards, having refused or removed those that were made from other input."""
    receipts, names = output.receipts(), map(_name, range(len(extraction.source.shards)))
    surplus = {name for name, receipt in receipts.items() if receipt.samples}.difference(names)
    found = {shard: receipts[_name(shard)] for shard in own if _name(shard) in receipts}
    # An input that was missing or damaged is tried again.
    whole = {shard for shard, receipt in found.items() if receipt.samples and not receipt.losses(OF_A_SHARD)}
    with ThreadPoolExecutor(_PLANNING_THREADS) as pool:
        before = [Fingerprint.parse(found[shard].inputs) for shard in whole]
        kept = {shard: now for shard, now in zip(whole, pool.map(extraction.inputs.if_unchanged, whole, before)) if now}
    output.discard({*surplus, *map(_name, whole.difference(kept))}, overwrite)
    output.discard([_name(shard) for shard in found if shard not in whole], overwrite=True)
    for shard, now in kept.items():
        if str(now) != found[shard].inputs:  # So that input which has moved is read through only once.
            output.save_receipt(_name(shard), replace(found[shard], inputs=str(now)))
    return set(kept)


def _write(extraction: Extraction, output: OutputFolder, job: _ShardJob) -> tuple[_ShardJob, Receipt]:
    shard, parts, part = job
    if not output.path.is_dir():
        raise ConfigError(f"A worker cannot see {output.path}. Choose an output folder that all machines share.")
    if receipt := output.receipt(_name(shard)):  # Its worker died after writing it, and the scheduler asks again.
        return job, receipt
    output.keep_commits(extraction.load(output.commits()))
    if parts:
        return job, parts.write(extraction, part)
    stats, looked, sums = Stats(), extraction.inputs.look(shard), list[int]()
    with closing(extraction.samples(shard, stats, sums)) as samples:
        return job, output.write(_name(shard), samples, stats, lambda: str(looked._replace(content=checksum(sums))))


def _try_one_sample(extraction: Extraction, commits: dict[str, str], shards: range) -> None:
    """A mistyped model or path must not cost the shards that are already there."""
    extraction.load(commits)
    stats = Stats()
    for shard in shards:
        with closing(extraction.samples(shard, stats, [])) as samples:
            if next(samples, None):
                return
        if sum(stats.skipped.values()) > extraction.limits.skips_at_start:
            break
    raise _unusable("No sample could be encoded, so nothing was overwritten", add_up([Receipt.of(stats)]))


def _name(shard: int) -> str:
    return f"{shard:06d}.tar"


def _unusable(what: str, total: Receipt) -> NoUsableDataError:
    reasons = [f"\n  {count:>9,}  {why}, first {total.examples[why]}" for why, count in total.skipped.items()]
    return NoUsableDataError(f"{what}.{''.join(reasons)}")
