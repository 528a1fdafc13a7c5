"""Runs a source's real task over all of its samples, or over an even selection."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from typing import Any, Callable, NamedTuple

from flamingo_data.common.randomness import permutation
from flamingo_data.errors import FlamingoDataError, ShardError, Skip
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.running import Result, TaskInput, finish_example, run_task
from flamingo_data.stream.spec import LoaderSpec, SourceSpec
from flamingo_data.task import PackableTask, Pieces, Task
from flamingo_data.tasks.document import DocumentTask
from flamingo_data.tools.validate.findings import Yield
from flamingo_data.tools.validate.lengths import Lengths

_SHARDS_IN_A_SELECTION = 16

#: For each shard to read, the places in it of the samples to try.
Selection = dict[int, Sequence[int]]


class _Judged(NamedTuple):
    result: Result
    #: The images shown at each threshold that accepts the sample.
    images_at: dict[float, int]
    length: int | None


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
    thresholds = list(source.task.threshold_variants())
    found = Yield(source.name, source.task.options().get("type", type(source.task).__name__))
    found.threshold = next(iter(thresholds), None)
    if task := _on_documents(source.task):
        found.labels, found.lengths = 0, Lengths(task.example_budget.tokens, task.splits)
    with closing(_inputs(source, spec, selection)) as inputs, ThreadPoolExecutor(threads) as pool:
        started = ((item.shard, item.record.key, pool.submit(_judge, source, spec, item)) for item in inputs)
        ahead = deque(islice(started, 4 * threads))
        while ahead:
            shard, key, future = ahead.popleft()
            ahead.extend(islice(started, 1))
            result, images_at, length = future.result()
            if found.lengths and length:
                found.lengths.counts[length] += 1
            found.samples += 1
            found.documents_at.update({threshold: int(threshold in images_at) for threshold in thresholds})
            found.images_at.update(images_at)
            if isinstance(result.value, Skip):
                found.stats.skip(result.value, shard, key)
            else:
                found.stats.notes.update(result.notes)
                for example in _examples(result.value):
                    found.image_tokens.update(source.task.image_tokens(example))
                    if task:
                        found.labels = (found.labels or 0) + task.trained_tokens(example)
                    if isinstance(source.task, PackableTask):
                        cost = source.task.cost(example)
                        found.tokens += int(cost[0] if isinstance(cost, Sequence) else cost)
            on_samples(1)
    return found


def _on_documents(task: Task) -> DocumentTask | None:
    """A user's subclass may make examples of another form."""
    return task if isinstance(task, DocumentTask) and task.is_built_in else None


def _whole_length(task: DocumentTask, result: Result, run: Callable[[Task], Result]) -> int | None:
    """The tokens of a sample if nothing were cut. That takes another run only if something was lost or split."""
    value = result.value
    if isinstance(value, Skip) or result.notes or len(_examples(value)) > 1:
        value = run(task.cutting_as({"max_tokens": None, "splits": False}) or task).value
    size = None if isinstance(value, Skip) else task.example_size(_examples(value)[0])
    return max(size.tokens, size.in_second_row) if size else None


def _examples(value: Any) -> list[Any]:
    return value if isinstance(value, Pieces) else [value]


def _inputs(source: SourceSpec, spec: LoaderSpec, selection: Selection) -> Generator[TaskInput, None, None]:
    for shard, places in sorted(selection.items()):
        wanted, label = set(places), source.shards.label(shard)
        # Counting has already reported a shard's error.
        with suppress(ShardError), closing(source.shards.read(shard, 0, ReadContext(spec.limits))) as records:
            for place, record in zip(range(places[-1] + 1), records):
                if place in wanted:
                    yield TaskInput(record, label, f"{spec.seed}/{shard}/{record.offset}")


def _judge(source: SourceSpec, spec: LoaderSpec, item: TaskInput) -> _Judged:

    def run(task: Task) -> Result:
        [result] = run_task(
            task, [item], curation=source.curation, limits=spec.limits, training=spec.training, skip_errors=True
        )
        value, notes, _ = finish_example(task, result.value, key=item.record.key, shard=item.shard, skip_errors=True)
        if isinstance(value, FlamingoDataError):
            raise value
        return result._replace(value=value, notes=[*result.notes, *notes])

    results, images_at = [], {}
    for threshold, task in source.task.threshold_variants().items():
        results.append(run(task))
        if not isinstance(value := results[-1].value, Skip):
            images_at[threshold] = sum(len(piece.images) for piece in _examples(value))
    result, documents = results[0] if results else run(source.task), _on_documents(source.task)
    return _Judged(result, images_at, _whole_length(documents, result, run) if documents else None)
