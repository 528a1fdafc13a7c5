"""The stage that runs the task: records go to the workers in jobs, and accepted examples come back in order."""

from __future__ import annotations

from collections import deque
from contextlib import nullcontext
from functools import cache
from typing import Any, Callable, Optional

from flamingo_data.errors import FlamingoDataError, Skip
from flamingo_data.media.transform import checking_only
from flamingo_data.order.layout import Layout
from flamingo_data.sources.records import Record
from flamingo_data.state.positions import LanePosition
from flamingo_data.stream.read import Mark, SliceEnd, SourceReader, cursor_at
from flamingo_data.stream.running import Result, TaskInput, run_task
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stage import Item, Provenance, Workers
from flamingo_data.stream.stats import Traffic
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.task import PackableTask, Task

# Plain tuples, since they are made for every sample and may be pickled.
_Result = tuple[Any, Any, int]  # What `run_task` gives.
# A `Provenance` or a `SliceEnd`, whether it is of a block, the reader's mark after it, and the traffic to count.
_Step = tuple[Any, bool, Mark, Optional[Traffic]]


class Preparer:
    """Gives the examples of one source in one lane, and counts the samples that are skipped."""

    def __init__(
        self, reader: SourceReader, spec: LoaderSpec, source: int, layout: Layout, workers: Workers, watchdog: Watchdog
    ) -> None:
        self._reader, self._spec, self._source, self._order = reader, spec, source, reader.order
        self._workers, self._watchdog, self.stats = workers, watchdog, reader.stats
        self._job_size, self._jobs_ahead = spec.prefetch_jobs(source, layout)
        self._mark = reader.mark()
        self._position: LanePosition | None = None
        self._jobs: deque[tuple[deque[_Step], Callable[[], list[_Result]]]] = deque()
        self._steps: deque[_Step] = deque()
        self._results: deque[_Result] = deque()
        self._non_empty: set[int] = set()  # The open visits that have given an example.

    def take(self) -> Item | None:
        while self.drop_unusable():
            pass
        if not self._steps:
            return None
        origin, is_block = self._pop_step()
        value = self._counted_result()
        if isinstance(value, FlamingoDataError):
            raise value
        self._non_empty.add(origin.visit)
        self._watchdog.accepted()
        # Read on to a whole shard's next good sample, so that its last skips and its error count with this batch.
        while not is_block and origin.visit in self._non_empty and self.drop_unusable():
            pass
        return Item(value, (origin,))

    def position(self) -> LanePosition:
        self._position = self._position or {"read": cursor_at(self._mark)}  # Most of many sources have not moved.
        return self._position

    def drop_unusable(self) -> bool:
        """If a skipped sample or the end of a slice comes next, count it, drop it and return True."""
        if not (self._steps or self._refill()):
            return False
        step, _, _, _ = self._steps[0]
        if type(step) is SliceEnd:
            self._end_slice(step)
        else:
            value, _, _ = self._results[0]
            if not isinstance(value, Skip):
                return False
            skipped = self._counted_result(), self._spec.label(step), step.key
            self.stats.skip(*skipped)
            self._watchdog.skipped(*skipped)
        self._pop_step()
        return True

    def _pop_step(self) -> tuple[Any, bool]:
        step, is_block, self._mark, traffic = self._steps.popleft()
        self._position = None
        if traffic:
            self.stats.add_traffic(traffic)
        return step, is_block

    def _counted_result(self) -> Any:
        value, notes, size = self._results.popleft()
        self.stats.bytes_read += size
        if notes:
            self.stats.note(notes, self._spec.sources[self._source].name)
        return value

    def _end_slice(self, end: SliceEnd) -> None:
        if end.error:
            if self._spec.on_shard_error == "raise":
                raise end.error
            self.stats.shard_error(end.error)
        if not (end.was_resumed or end.part.visit in self._non_empty):
            self._watchdog.slice_was_empty(end.part, end.error, end.part.pass_number < self._order.first_pass)
        self._non_empty.discard(end.part.visit)

    def _refill(self) -> bool:
        self._submit(may_wait=not self._jobs)
        if not self._jobs:
            return False
        self._steps, wait = self._jobs.popleft()
        self._submit(may_wait=False)
        self._results = deque(self.stats.timed("prepare", wait))
        return True

    def _submit(self, may_wait: bool) -> None:
        reader, source = self._reader, self._source
        while len(self._jobs) < self._jobs_ahead:
            steps: deque[_Step] = deque()
            inputs = []
            while len(steps) < self._job_size and (may_wait or reader.is_ready()) and (step := reader.take()):
                if isinstance(step, SliceEnd):
                    steps.append((step, False, reader.mark(), step.traffic))
                else:
                    record, part, random_key, traffic = step
                    inputs.append((record, part.shard, random_key))
                    origin = Provenance(source, part.visit, record.offset, part.shard, 0, record.key)
                    steps.append((origin, part.parts > 0, reader.mark(), traffic))
                may_wait = False
            if not steps:
                return
            self._jobs.append((steps, self._workers.submit(_prepare, self._source, inputs) if inputs else list))


def _prepare(spec: LoaderSpec, index: int, records: list[tuple[Record, int, str]]) -> list[_Result]:
    """Run the task on a job's records, on a worker. It empties `records`, since their bytes may be large."""
    source = spec.sources[index]
    label = cache(source.shards.label)
    inputs = [TaskInput(record, label(shard), f"{key}/{record.offset}") for record, shard, key in records]
    records.clear()
    return [(value, notes or (), size) for value, notes, size in run_source_task(spec, index, source.task, inputs)]


def run_source_task(spec: LoaderSpec, index: int, task: Task, inputs: list[TaskInput]) -> list[Result]:
    curation, skips = spec.sources[index].curation, spec.on_task_error == "skip"
    # A user's task may judge a sample by its pixels, so it always gets them.
    task = task.planning() if spec.batching.plans and isinstance(task, PackableTask) else task
    with checking_only() if spec.is_dry_run and task.is_built_in else nullcontext():
        return run_task(task, inputs, curation=curation, limits=spec.limits, training=spec.training, skip_errors=skips)
