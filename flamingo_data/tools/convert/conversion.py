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
from flamingo_data.stream.stats import Tally
from flamingo_data.tools.writing.output import OutputFolder
from flamingo_data.tools.writing.receipts import OF_AN_IMAGE, add_up, report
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

    def run(self, on_shards: Callable[[int], object] = lambda count: None) -> dict[str, Any]:
        """Write what is missing, and report on all of the conversion's shards, as plain data."""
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
        receipts = self._output.finish(self._names, given_up=damaged)
        total = add_up(receipts)
        images = total.losses(OF_AN_IMAGE)
        return {
            **report(self._output.path, receipts, len(self._finished)),
            "missing_images": total.skipped.get("missing_image", 0) + images.get("missing_image", 0),
            "skipped_images": images,
            "missing_inputs": self._conversion.missing_inputs,
            "damaged_inputs": sorted(damaged.values()),
        }

    def _keep_what_fits(self, overwrite: bool) -> set[str]:
        """Return the finished shards of this conversion, having refused or removed those of another."""
        receipts = self._output.receipts()
        written = {name for name, receipt in receipts.items() if receipt.samples}
        ours = written.intersection(self._names)
        jobs = (job for job in self._conversion.jobs() if job.name in ours) if ours else ()
        fingerprints = map_in_processes(_fingerprint, jobs, min(self._workers, len(ours)))
        finished = {name for name, fingerprint in fingerprints if fingerprint == receipts[name].inputs}
        self._output.discard((ours if self._conversion.adds_to_folder else written) - finished, overwrite)
        return finished


def _fingerprint(job: Job) -> tuple[str, str]:
    return job.name, job.fingerprint()


def _write(output: OutputFolder, job: Job) -> dict[str, str]:
    """If the input is damaged, the shard's name and the fault."""
    tally = Tally()
    try:
        output.write(job.name, job.samples(tally), tally, job.fingerprint())
    except DamagedInput as fault:
        return {job.name: str(fault)}
    return {}
