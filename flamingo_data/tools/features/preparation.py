"""Decides which shards are still to be made, has them made, and sums up."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any, Callable

from flamingo_data.digests import digest, sampled_digest
from flamingo_data.errors import ConfigError, NoUsableDataError
from flamingo_data.sources.manifest import LocalPath
from flamingo_data.sources.source import TarSource
from flamingo_data.stores.locations import name_of, scheme_of
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.stats import Tally
from flamingo_data.tools.features.extraction import Extraction
from flamingo_data.tools.writing.output import OutputFolder, Progress
from flamingo_data.tools.writing.receipts import OF_A_SHARD, Receipt, add_up, report

#: Runs a function over items, here or elsewhere, and yields the results in any order.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Generator[Any, None, None]]


def prepare(
    extraction: Extraction, folder: str, map_items: Map, *, rank: int, ranks: int, overwrite: bool, progress: Progress
) -> dict[str, Any]:
    """Make every `ranks`-th shard, so that ranks need no contact, and report on the whole folder."""
    output, shards = OutputFolder(folder, extraction.settings()), range(len(extraction.source.shards))
    _refuse_own_input(extraction, output)
    if overwrite and output.path.exists():
        list(map_items(partial(_try_one_sample, extraction), [shards]))
    output.claim(overwrite)
    names, own = list(map(_name, shards)), shards[rank::ranks]
    kept = _keep_what_fits(extraction, output, own, overwrite)
    if missing := [shard for shard in own if shard not in kept]:
        output.begin(names)
        limits, limit, in_a_row = extraction.limits, "skips_in_a_row" if kept else "skips_at_start", add_up([])
        receipts = map_items(partial(_write, extraction, output), missing)
        with progress(len(missing)) as advance, closing(receipts):
            for receipt in receipts:
                advance(1)
                if receipt.samples:
                    limit, in_a_row = "skips_in_a_row", add_up([])
                    continue
                in_a_row = add_up([in_a_row, receipt])
                if (skips := sum(in_a_row.skipped.values())) > getattr(limits, limit):
                    raise _unusable(limits.exceeded(limit, f"{skips:,} samples in a row were skipped"), in_a_row)
    finished = output.finish(names)
    return {
        **report(output.path, finished, len(kept)),
        "written": len(missing),
        "unfinished": len(names) - len(finished),  # Other ranks have these to go.
        "bad_inputs": add_up(finished).losses(OF_A_SHARD),
    }


def _refuse_own_input(extraction: Extraction, output: OutputFolder) -> None:
    source = extraction.source.shards
    for folder in set(map(os.path.dirname, source.locations)) if isinstance(source, TarSource) else ():
        if scheme_of(folder) == "file" and os.path.realpath(folder) == os.path.realpath(output.path):
            raise ConfigError(f"{output.path} holds the input shards. Choose another output folder.")


def _keep_what_fits(extraction: Extraction, output: OutputFolder, own: range, overwrite: bool) -> set[int]:
    """Return this rank's finished shards, having refused or removed those that were made from other input."""
    receipts, names = output.receipts(), map(_name, range(len(extraction.source.shards)))
    surplus = {name for name, receipt in receipts.items() if receipt.samples}.difference(names)
    found = {shard: receipts[_name(shard)] for shard in own if _name(shard) in receipts}
    # An input that was missing or damaged is tried again.
    whole = {shard for shard, receipt in found.items() if receipt.samples and not receipt.losses(OF_A_SHARD)}
    kept = {shard for shard in whole if _made_from(found[shard], _fingerprint(extraction, shard))}
    output.discard({*surplus, *map(_name, whole - kept)}, overwrite)
    output.discard([_name(shard) for shard in found if shard not in whole], overwrite=True)
    return kept


def _write(extraction: Extraction, output: OutputFolder, shard: int) -> Receipt:
    if not output.path.is_dir():
        raise ConfigError(f"A worker cannot see {output.path}. Choose an output folder that all machines share.")
    if receipt := output.receipt(_name(shard)):  # Its worker died after writing it, and the scheduler asks again.
        return receipt
    tally, inputs = Tally(), _fingerprint(extraction, shard)
    with closing(extraction.samples(shard, tally)) as samples:
        return output.write(_name(shard), samples, tally, inputs)


def _try_one_sample(extraction: Extraction, shards: range) -> None:
    """A mistyped model or path must not cost the shards that are already there."""
    tally = Tally()
    for shard in shards:
        with closing(extraction.samples(shard, tally)) as samples:
            if next(samples, None):
                return
        if sum(tally.skipped.values()) > extraction.limits.skips_at_start:
            break
    raise _unusable("No sample could be encoded, so nothing was overwritten", add_up([Receipt.of(tally)]))


def _name(shard: int) -> str:
    return f"{shard:06d}.tar"


def _fingerprint(extraction: Extraction, shard: int) -> str:
    """A tar's name and, if it is at hand, a digest of it; or a digest of a manifest's rows and their clips' sizes."""
    source = extraction.source.shards
    if isinstance(source, TarSource):
        location = source.locations[shard]
        return f"{digest(name_of(location))}/{sampled_digest(location) if os.path.isfile(location) else ''}"
    rows = []
    for record in source.read(shard, 0, ReadContext(extraction.limits)):
        sizes = [os.path.getsize(member) for member in record.members.values() if isinstance(member, LocalPath)]
        rows.append((record.key, record.members.get("json"), sizes, record.problem and record.problem.reason))
    return f"{digest(rows)}/"


def _made_from(receipt: Receipt, fingerprint: str) -> bool:
    """A tar that has been deleted, or has moved between a disk and a store, is known by its name alone."""
    return receipt.inputs.startswith(fingerprint) or fingerprint.startswith(receipt.inputs)


def _unusable(what: str, total: Receipt) -> NoUsableDataError:
    reasons = [f"\n  {count:>9,}  {why}, first {total.examples[why]}" for why, count in total.skipped.items()]
    return NoUsableDataError(f"{what}.{''.join(reasons)}")
