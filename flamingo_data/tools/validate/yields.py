"""Runs a source's real task over all of its samples, or over an even selection."""

from __future__ import annotations

import copy
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple

from flamingo_data.errors import FlamingoDataError, ShardError, Skip
from flamingo_data.processes import map_in_pool
from flamingo_data.randomness import permutation
from flamingo_data.sources.records import Record
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.prepare import apply_error_policy
from flamingo_data.stream.spec import LoaderSpec, SourceSpec
from flamingo_data.task import BucketedTask, Pieces, Sample, Task, attempt
from flamingo_data.tasks.mmc4 import Mmc4Task
from flamingo_data.tools.validate.findings import Yield

_THRESHOLDS = (0.15, 0.2, 0.22, 0.24, 0.26, 0.28, 0.3, 0.35)
_SHARDS_IN_A_SELECTION = 16

#: For each shard to read, the places in it of the samples to try.
Selection = dict[int, Sequence[int]]


class _Verdict(NamedTuple):
    place: tuple[int, int]
    key: str
    skip: Skip | None
    notes: Sequence[str] = ()
    #: For each threshold tried, the images shown, or None if the document is skipped.
    images_at: Sequence[tuple[float, int | None]] = ()


def select(sizes: Sequence[int], most: int | None, seed: int) -> Selection:
    """Evenly spaced through a few random shards. Their heads would be quicker to read, but are often not typical."""
    if most is None or most >= sum(sizes):
        return {shard: range(size) for shard, size in enumerate(sizes) if size}
    shards: list[int] = []
    total = 0
    for shard in permutation(len(sizes), "validate", seed).tolist():
        if sizes[shard] and (total < most or len(shards) < _SHARDS_IN_A_SELECTION):
            shards.append(shard)
            total += sizes[shard]
    places: dict[int, list[int]] = {}
    rest, start, end = iter(shards), 0, 0
    for place in ((2 * step + 1) * total // (2 * most) for step in range(most)):
        while place >= end:
            shard = next(rest)
            start, end = end, end + sizes[shard]
        places.setdefault(shard, []).append(place - start)
    return dict(places)


def measure_yield(
    source: SourceSpec, spec: LoaderSpec, selection: Selection, threads: int, on_samples: Callable[[int], object]
) -> Yield:
    task = source.task
    found = Yield(source.name, task.options().get("type", type(task).__name__))
    found.threshold = task.sim_threshold if isinstance(task, Mmc4Task) else None
    first_skips: dict[str, tuple[int, int]] = {}
    with (
        closing(_records(source, selection, ReadContext(spec.limits))) as records,
        ThreadPoolExecutor(threads) as pool,
    ):
        for verdict in map_in_pool(pool, partial(_judge, source, spec), records, ahead=4 * threads):
            found.samples += 1
            for threshold, images in verdict.images_at:
                found.documents_at[threshold] += images is not None
                found.images_at[threshold] += images or 0
            if skip := verdict.skip:
                found.skipped[skip.reason] += 1
                if verdict.place <= first_skips.get(skip.reason, verdict.place):  # Verdicts arrive in any order.
                    first_skips[skip.reason], shard = verdict.place, source.shards.label(verdict.place[0])
                    found.examples[skip.reason] = {"shard": shard, "key": verdict.key, "detail": skip.detail[:400]}
            else:
                found.notes.update(verdict.notes)
            on_samples(1)
    return found


def _records(
    source: SourceSpec, selection: Selection, reading: ReadContext
) -> Generator[tuple[int, Record], None, None]:
    for shard, places in selection.items():
        wanted = set(places)
        # Counting has already reported a shard's fault.
        with suppress(ShardError), closing(source.shards.read(shard, 0, reading)) as records:
            yield from ((shard, record) for place, record in zip(range(places[-1] + 1), records) if place in wanted)


def _judge(source: SourceSpec, spec: LoaderSpec, item: tuple[int, Record]) -> _Verdict:
    shard, record = item
    place = shard, record.offset
    try:
        members = source.read(record)
    except Skip as skip:
        return _Verdict(place, record.key, skip)

    def run(task: Task) -> tuple[Any, list[str]]:
        sample = Sample(
            record.key,
            members,
            shard=source.shards.label(shard),
            limits=spec.limits,
            training=spec.training,
            random_key=f"{spec.seed}/{shard}/{record.offset}",
        )
        result = attempt(task.prepare, sample, sample)
        if isinstance(task, BucketedTask) and not isinstance(result, (Skip, FlamingoDataError)):
            result = attempt(task.finish, result, sample)
        if isinstance(result := apply_error_policy(result, spec), FlamingoDataError):
            raise result
        return result, sample.notes

    images_at = []
    if isinstance(source.task, Mmc4Task):
        runs = {threshold: run(task) for threshold, task in _at_thresholds(source.task).items()}
        images_at = [(threshold, _images(result)) for threshold, (result, _) in runs.items()]
        result, notes = runs[source.task.sim_threshold]
    else:
        result, notes = run(source.task)
    return _Verdict(place, record.key, result if isinstance(result, Skip) else None, notes, images_at)


def _at_thresholds(task: Mmc4Task) -> dict[float, Task]:
    """Copies for one document, which decode each of its images once between them."""
    transform: Any = SimpleNamespace(load=lru_cache(maxsize=None)(task.transform.load))
    copies: dict[float, Task] = {}
    for threshold in {*_THRESHOLDS, task.sim_threshold}:
        copies[threshold] = other = copy.copy(task)
        other.sim_threshold, other.transform = threshold, transform
    return copies


def _images(result: Any) -> int | None:
    if isinstance(result, Skip):
        return None
    return sum(len(example.images) for example in (result if isinstance(result, Pieces) else [result]))
