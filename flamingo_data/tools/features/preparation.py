"""Decides which shards are still to be made, has them made, and sums up."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

from flamingo_data.digests import digest, sampled_digest
from flamingo_data.errors import ConfigError, NoUsableDataError
from flamingo_data.sources.manifest import LocalPath
from flamingo_data.sources.source import TarSource
from flamingo_data.stores.locations import name_of, scheme_of
from flamingo_data.stores.streams import ReadContext
from flamingo_data.tools.features.extraction import SHARD_FAULT, Extraction
from flamingo_data.tools.writing.output import OutputFolder, Receipt
from flamingo_data.tools.writing.tally import Tally

#: Runs a function over items, here or elsewhere, and yields the results in any order.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Generator[Any, None, None]]


@dataclass(frozen=True)
class Outcome:
    """Totals cover the whole folder, whichever run or rank wrote it."""

    output_dir: str
    shards: int
    samples: int
    bytes: int
    #: Of this rank's shards, how many it made now and how many were already there.
    written: int
    kept: int
    #: Shards that other ranks have yet to finish.
    unfinished: int
    skipped: dict[str, int]
    #: Input shards that are missing or damaged, by reason. Their whole samples are used, and a rerun tries them again.
    bad_inputs: dict[str, int]
    examples: dict[str, str]


class Preparation:
    """Making one checks the output folder. Ranks need no contact: rank r makes shards r, r + world_size, ..."""

    def __init__(
        self,
        extraction: Extraction,
        output_dir: str | os.PathLike[str],
        map_items: Map,
        *,
        rank: int = 0,
        world_size: int = 1,
        overwrite: bool = False,
    ) -> None:
        self._extraction, self._map = extraction, map_items
        self._output = OutputFolder(output_dir, extraction.settings())
        self._refuse_own_input()
        if overwrite and self._output.path.exists():
            list(map_items(partial(_try_one_sample, extraction), [range(len(extraction.source.shards))]))
        self._output.claim(overwrite)
        self._names = [_name(shard) for shard in range(len(extraction.source.shards))]
        self._own = range(rank, len(extraction.source.shards), world_size)
        self._kept = self._keep_what_fits(overwrite)
        self.shards_to_write = [shard for shard in self._own if shard not in self._kept]

    def run(self, on_shards: Callable[[int], object] = lambda count: None) -> Outcome:
        limits = self._extraction.limits
        limit, in_a_row = "skips_in_a_row" if self._kept else "skips_at_start", Tally()
        if self.shards_to_write:
            self._output.begin(self._names)
            with closing(self._map(partial(_write, self._extraction, self._output), self.shards_to_write)) as receipts:
                for receipt in receipts:
                    on_shards(1)
                    if receipt.samples:
                        limit, in_a_row = "skips_in_a_row", Tally()
                        continue
                    in_a_row.counts.update(receipt.skipped)
                    in_a_row.examples = {**receipt.examples, **in_a_row.examples}
                    if (skips := sum(in_a_row.counts.values())) > getattr(limits, limit):
                        raise _unusable(limits.exceeded(limit, f"{skips:,} samples in a row were skipped"), in_a_row)
        return self._outcome()

    def _refuse_own_input(self) -> None:
        source, output = self._extraction.source.shards, os.path.realpath(self._output.path)
        folders = set(map(os.path.dirname, source.locations)) if isinstance(source, TarSource) else set()
        if any(scheme_of(folder) == "file" and os.path.realpath(folder) == output for folder in folders):
            raise ConfigError(f"{self._output.path} holds the input shards. Choose another output folder.")

    def _keep_what_fits(self, overwrite: bool) -> set[int]:
        """Return this rank's finished shards, having refused or removed those that were made from other input."""
        receipts = self._output.receipts()
        surplus = {name for name, receipt in receipts.items() if receipt.samples} - set(self._names)
        found = {shard: receipts[_name(shard)] for shard in self._own if _name(shard) in receipts}
        finished = {shard for shard, receipt in found.items() if receipt.samples and not _faults(receipt.skipped)}
        changed = {shard for shard in finished if not _made_from(found[shard], _fingerprint(self._extraction, shard))}
        if not overwrite:
            self._output.refuse_stale({*surplus, *map(_name, changed)})
        kept = finished - changed
        for name in {*surplus, *(_name(shard) for shard in found if shard not in kept)}:
            self._output.remove(name)
        return kept

    def _outcome(self) -> Outcome:
        totals = self._output.finish(self._names)
        faults = _faults(totals.skipped)
        return Outcome(
            output_dir=str(self._output.path),
            shards=totals.shards,
            samples=totals.samples,
            bytes=totals.bytes,
            written=len(self.shards_to_write),
            kept=len(self._kept),
            unfinished=len(totals.unfinished),
            skipped={reason: count for reason, count in totals.skipped.items() if reason not in faults},
            bad_inputs={reason.removeprefix(SHARD_FAULT): count for reason, count in faults.items()},
            examples={why.removeprefix(SHARD_FAULT): case.rstrip(": ") for why, case in totals.examples.items()},
        )


def _write(extraction: Extraction, output: OutputFolder, shard: int) -> Receipt:
    if not output.path.is_dir():
        raise ConfigError(f"A worker cannot see {output.path}. Choose an output folder that all machines share.")
    if receipt := output.receipt(_name(shard)):  # Its worker died after writing it, and the scheduler asks again.
        return receipt
    tally, inputs = Tally(), _fingerprint(extraction, shard)
    with closing(extraction.samples(shard, tally)) as samples:
        return output.write(_name(shard), samples, tally.counts, inputs, tally.examples)


def _try_one_sample(extraction: Extraction, shards: range) -> None:
    """A mistyped model or path must not cost the shards that are already there."""
    tally = Tally()
    for shard in shards:
        with closing(extraction.samples(shard, tally)) as samples:
            if next(samples, None):
                return
        if sum(tally.counts.values()) > extraction.limits.skips_at_start:
            break
    raise _unusable("No sample could be encoded, so nothing was overwritten", tally)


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


def _faults(skipped: dict[str, int]) -> dict[str, int]:
    return {reason: count for reason, count in skipped.items() if reason.startswith(SHARD_FAULT)}


def _unusable(what: str, tally: Tally) -> NoUsableDataError:
    reasons = [f"\n  {count:>9,}  {why}, first {tally.examples[why]}" for why, count in tally.counts.most_common()]
    return NoUsableDataError(f"{what}.{''.join(reasons)}")
