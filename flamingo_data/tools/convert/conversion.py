"""Runs a conversion: in parallel, one job for each shard, and only the jobs that an earlier run left undone."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable

from flamingo_data.processes import map_in_processes
from flamingo_data.tools.writing.output import OutputFolder
from flamingo_data.tools.writing.tally import OF_AN_IMAGE, Tally
from flamingo_data.tools.writing.writer import RawSample


class DamagedInput(Exception):
    """One job's input file is broken. The other jobs go on."""


class Job(ABC):
    """The making of one shard. It is pickled to reach a worker."""

    name: str

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes when the shard's inputs do, but not when they move."""

    @abstractmethod
    def samples(self, tally: Tally) -> Iterator[RawSample]: ...


@dataclass(frozen=True)
class Conversion:
    #: The format and the options that shape every shard.
    settings: dict[str, Any]
    #: Called once to check the input and once to convert it, so that a large table is never held in memory.
    jobs: Callable[[], Iterable[Job]]
    #: Whether a shard's name comes from its input, so that runs over different inputs can share a folder.
    adds_to_folder: bool = False
    missing_inputs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    """Totals cover all of the conversion's shards, whichever run wrote them."""

    output_dir: str
    shards: int
    #: Shards that were already there.
    kept: int
    samples: int
    bytes: int
    missing_images: int
    skipped: dict[str, int]
    #: Images that are left out of documents which are kept.
    skipped_images: dict[str, int]
    examples: dict[str, str]
    missing_inputs: list[str]
    damaged_inputs: list[str]


class Converter:
    """Making one checks the input and the output folder. Nothing is deleted before the input has been read through."""

    def __init__(
        self, conversion: Conversion, output_dir: str | os.PathLike[str], workers: int = 1, overwrite: bool = False
    ) -> None:
        self._conversion, self._workers = conversion, workers
        self._output = OutputFolder(output_dir, conversion.settings)
        self._names = [job.name for job in conversion.jobs()]
        self._output.claim(overwrite)
        self._finished = self._keep_what_fits(overwrite)
        self.shards_to_write = len(self._names) - len(self._finished)

    def run(self, on_shards: Callable[[int], object] = lambda count: None) -> Outcome:
        jobs = (job for job in self._conversion.jobs() if job.name not in self._finished)
        damaged: dict[str, str] = {}
        self._output.begin(self._names, beside_others=self._conversion.adds_to_folder)
        try:
            workers = min(self._workers, self.shards_to_write)
            with closing(map_in_processes(partial(_write, self._output), jobs, workers)) as faults:
                for fault in faults:
                    damaged.update(fault)
                    on_shards(1)
        except BaseException:
            self._output.remove_partial_files(set(self._names))
            raise
        return self._outcome(damaged)

    def _keep_what_fits(self, overwrite: bool) -> set[str]:
        """Return the finished shards of this conversion, having refused or removed those of another."""
        receipts = self._output.receipts()
        written = {name for name, receipt in receipts.items() if receipt.samples}
        ours = written.intersection(self._names)
        jobs = (job for job in self._conversion.jobs() if job.name in ours) if ours else ()
        fingerprints = map_in_processes(_fingerprint, jobs, min(self._workers, len(ours)))
        finished = {name for name, fingerprint in fingerprints if fingerprint == receipts[name].inputs}
        stale = sorted((ours if self._conversion.adds_to_folder else written) - finished)
        if not overwrite:
            self._output.refuse_stale(stale)
        for name in stale:
            self._output.remove(name)
        return finished

    def _outcome(self, damaged: dict[str, str]) -> Outcome:
        totals = self._output.finish(self._names, given_up=damaged)
        skipped = {reason: count for reason, count in totals.skipped.items() if not reason.startswith(OF_AN_IMAGE)}
        images = {why.removeprefix(OF_AN_IMAGE): count for why, count in totals.skipped.items() if why not in skipped}
        return Outcome(
            output_dir=str(self._output.path),
            shards=totals.shards,
            kept=len(self._finished),
            samples=totals.samples,
            bytes=totals.bytes,
            missing_images=skipped.get("missing_image", 0) + images.get("missing_image", 0),
            skipped=skipped,
            skipped_images=images,
            examples={reason.removeprefix(OF_AN_IMAGE): example for reason, example in totals.examples.items()},
            missing_inputs=self._conversion.missing_inputs,
            damaged_inputs=sorted(damaged.values()),
        )


def _fingerprint(job: Job) -> tuple[str, str]:
    return job.name, job.fingerprint()


def _write(output: OutputFolder, job: Job) -> dict[str, str]:
    """If the input is damaged, the shard's name and the fault."""
    tally = Tally()
    try:
        output.write(job.name, job.samples(tally), tally.counts, job.fingerprint(), tally.examples)
    except DamagedInput as fault:
        return {job.name: str(fault)}
    return {}
