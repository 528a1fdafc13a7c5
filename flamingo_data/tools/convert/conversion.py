"""Runs a conversion: in parallel, one job for each shard, and only the jobs that an earlier run left undone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Callable, NamedTuple, Protocol

from flamingo_data.common.processes import map_in_processes
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.writing.output import OutputFolder, Progress
from flamingo_data.tools.writing.receipts import OF_AN_IMAGE, add_up, report
from flamingo_data.tools.writing.writer import RawSample


class DamagedInput(Exception):
    """One job's input file is broken. The other jobs go on."""


class Job(Protocol):
    """The making of one shard. It is pickled to reach a worker."""

    name: str

    def fingerprint(self) -> str:
        """Changes when the shard's inputs do, but not when they move."""

    def samples(self, stats: Stats) -> Iterator[RawSample]: ...


class Conversion(NamedTuple):
    #: The format and the options that shape every shard.
    settings: dict[str, Any]
    #: Called once to check the input and once to convert it, so that a large table is never held in memory.
    jobs: Callable[[], Iterable[Job]]
    #: Whether a shard's name comes from its input, so that runs over different inputs can share a folder.
    adds_to_folder: bool = False
    missing_inputs: Sequence[str] = ()


def convert(conversion: Conversion, folder: str, workers: int, overwrite: bool, progress: Progress) -> dict[str, Any]:
    """Write the missing shards, and report on all. Nothing is deleted before the input has been read through."""
    output = OutputFolder(folder, conversion.settings)
    names = [job.name for job in conversion.jobs()]
    output.claim(overwrite)
    written = {name: receipt.inputs for name, receipt in output.receipts().items() if receipt.samples}
    ours = set(written).intersection(names)
    jobs = (job for job in conversion.jobs() if job.name in ours) if ours else ()
    fingerprints = map_in_processes(_fingerprint, jobs, min(workers, len(ours)))
    kept = {name for name, fingerprint in fingerprints if fingerprint == written[name]}
    output.discard((ours if conversion.adds_to_folder else set(written)) - kept, overwrite)

    output.begin(names, beside_others=conversion.adds_to_folder)
    jobs, count = (job for job in conversion.jobs() if job.name not in kept), len(names) - len(kept)
    faults, damaged = map_in_processes(partial(_write, output), jobs, min(workers, count)), {}
    try:
        with progress(count) as advance, closing(faults):
            for fault in faults:
                damaged.update(fault)
                advance(1)
    except BaseException:
        output.remove_partial_files(set(names))
        raise

    receipts = output.finish(names, given_up=damaged)
    total = add_up(receipts)
    return {
        **report(output.path, receipts, len(kept)),
        "missing_images": sum(total.losses(mark).get("missing_image", 0) for mark in ("", OF_AN_IMAGE)),
        "skipped_images": total.losses(OF_AN_IMAGE),
        "missing_inputs": list(conversion.missing_inputs),
        "damaged_inputs": sorted(damaged.values()),
    }


def _fingerprint(job: Job) -> tuple[str, str]:
    return job.name, job.fingerprint()


def _write(output: OutputFolder, job: Job) -> dict[str, str]:
    """If the input is damaged, the shard's name and the fault."""
    stats = Stats()
    try:
        fingerprint = job.fingerprint()  # Taken first, so that a change while it is read shows in the next run.
        output.write(job.name, job.samples(stats), stats, lambda: fingerprint)
    except DamagedInput as fault:
        return {job.name: str(fault)}
    return {}
