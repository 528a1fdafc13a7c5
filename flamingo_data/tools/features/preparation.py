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
from flamingo_data.tools.writing.output import OutputFolder
from flamingo_data.tools.writing.receipts import OF_A_SHARD, Receipt, add_up, report

#: Runs a function over items, here or elsewhere, and yields the results in any order.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Generator[Any, None, None]]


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

    def run(self, on_shards: Callable[[int], object] = lambda count: None) -> dict[str, Any]:
        """Write this rank's missing shards, and report on the whole folder, as plain data."""
        limits = self._extraction.limits
        limit, in_a_row = "skips_in_a_row" if self._kept else "skips_at_start", add_up([])
        if self.shards_to_write:
            self._output.begin(self._names)
            with closing(self._map(partial(_write, self._extraction, self._output), self.shards_to_write)) as receipts:
                for receipt in receipts:
                    on_shards(1)
                    if receipt.samples:
                        limit, in_a_row = "skips_in_a_row", add_up([])
                        continue
                    in_a_row = add_up([in_a_row, receipt])
                    if (skips := sum(in_a_row.skipped.values())) > getattr(limits, limit):
                        raise _unusable(limits.exceeded(limit, f"{skips:,} samples in a row were skipped"), in_a_row)
        finished = self._output.finish(self._names)
        return {
            **report(self._output.path, finished, len(self._kept)),
            "written": len(self.shards_to_write),
            "unfinished": len(self._names) - len(finished),  # Other ranks have these to go.
            "bad_inputs": add_up(finished).losses(OF_A_SHARD),
        }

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
        # An input that was missing or damaged is tried again.
        whole = {shard for shard, receipt in found.items() if receipt.samples and not receipt.losses(OF_A_SHARD)}
        kept = {shard for shard in whole if _made_from(found[shard], _fingerprint(self._extraction, shard))}
        self._output.discard({*surplus, *map(_name, whole - kept)}, overwrite)
        self._output.discard([_name(shard) for shard in found if shard not in whole], overwrite=True)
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
