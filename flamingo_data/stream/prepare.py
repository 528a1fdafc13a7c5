"""One source in one lane: raw samples go out to the pool, and accepted examples come back in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextlib import closing
from typing import Any, Callable, NamedTuple

from flamingo_data.errors import BadSample, FlamingoDataError, ShardError, Skip, StateError, TaskError
from flamingo_data.order.shards import Entry, Plan
from flamingo_data.runtime.pool import Pool
from flamingo_data.sources.records import Record
from flamingo_data.state.positions import Cursor, Place
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stats import Tally
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.stream.windows import Run, WindowReader
from flamingo_data.task import Sample


class Outcome(NamedTuple):
    """What a task made of one sample."""

    #: An example, a `Skip`, or an error to raise.
    result: Any
    key: str
    shard: str
    place: Place
    notes: Sequence[str] = ()
    size: int = 0
    #: False for the later pieces of a split sample, so that it is counted once.
    is_first_piece: bool = True


class _EntryEnd(NamedTuple):
    entry: Entry
    fault: ShardError | None


class Feed:
    def __init__(
        self,
        spec: LoaderSpec,
        source: int,
        plan: Plan,
        cursor: Cursor,
        *,
        pool: Pool,
        samples_ahead: int,
        watchdog: Watchdog,
        tally: Tally,
    ) -> None:
        self.cursor = cursor
        self._spec, self._index, self._source = spec, source, spec.sources[source]
        self._plan, self._pool, self._watchdog, self._tally = plan, pool, watchdog, tally
        self._job_size = max(1, min(self._source.task.samples_per_job, samples_ahead // 2))
        self._jobs_ahead = -(-samples_ahead // self._job_size)
        self._jobs: deque[tuple[Run, Callable[[], list[Outcome]]]] = deque()
        self._steps: deque[tuple[Outcome | _EntryEnd, Cursor]] = deque()
        self._entry_gave = cursor != Cursor(cursor.entry)
        self._reader = WindowReader(
            self._source.shards,
            plan,
            cursor,
            most_samples=spec.window_samples,
            most_bytes=max(1, spec.window_bytes // len(spec.sources)),
            limits=spec.limits,
        )

    def take(self) -> Outcome | None:
        """The next accepted example, or None at the end of a finite plan."""
        while self.pass_unusable():
            pass
        if not self._steps:
            return None
        outcome, self.cursor = self._steps.popleft()
        assert isinstance(outcome, Outcome)
        self._count(outcome)
        if isinstance(outcome.result, FlamingoDataError):
            raise outcome.result
        self._entry_gave = True
        self._watchdog.accepted()
        # Going on to the entry's next good sample puts a shard's last skips, and its fault, in the account on time.
        while self.cursor.entry == outcome.place.entry and self.pass_unusable():
            pass
        return outcome

    def pass_unusable(self) -> bool:
        """If the next step of the stream is a skip or the end of an entry, count it and return True."""
        if not (self._steps or self._refill()):
            return False
        step, cursor = self._steps[0]
        if isinstance(step, _EntryEnd):
            self._end_entry(step)
        elif isinstance(step.result, Skip):
            self._count(step)
            self._tally.skip(step.result, step.shard, step.key)
            self._watchdog.skipped(step.result, step.shard, step.key)
        else:
            return False
        self._steps.popleft()
        self.cursor = cursor
        return True

    def _count(self, outcome: Outcome) -> None:
        self._tally.bytes_read += outcome.size
        if outcome.notes:
            self._tally.notes.update(outcome.notes)

    def _end_entry(self, end: _EntryEnd) -> None:
        if end.fault:
            if self._spec.on_shard_error == "raise":
                raise end.fault
            self._tally.shard_error(end.fault)
        if not self._entry_gave:
            self._watchdog.barren(end.entry, end.fault)
        self._entry_gave = False

    def _refill(self) -> bool:
        self._submit()
        if not self._jobs:
            return False
        run, wait = self._jobs.popleft()
        self._submit(may_wait=False)
        entry, offset, taken = run.cursor
        self._steps += [(outcome, Cursor(entry, offset, count)) for count, outcome in enumerate(wait(), taken + 1)]
        self._tally.retries += run.retries
        if run.following and run.following.entry != entry:
            self._steps.append((_EntryEnd(run.entry, run.fault), run.following))
        elif run.following and self._steps:
            self._steps[-1] = self._steps[-1][0], run.following
        return bool(self._steps) or self._refill()

    def _submit(self, may_wait: bool = True) -> None:
        while len(self._jobs) < self._jobs_ahead:
            run = self._reader.take(self._job_size, wait=may_wait and not self._jobs)
            if run is None:
                return
            self._jobs.append((run, self._pool.submit(self._prepare_all, run.cursor.entry, run.entry, run.records)))

    def _prepare_all(self, number: int, entry: Entry, records: deque[Record]) -> list[Outcome]:
        """Runs on a worker, and empties `records`, since their bytes may be large."""
        spec, source = self._spec, self._source
        shard, key = source.shards.label(entry.shard), self._plan.random_key(number)
        limits, training = spec.limits, spec.training

        def read(record: Record) -> Sample | Skip:
            try:
                members = source.read(record)
            except Skip as skip:
                return skip.with_traceback(None)
            random_key = f"{key}/{record.offset}"
            return Sample(record.key, members, shard=shard, limits=limits, training=training, random_key=random_key)

        samples = [read(record) for record in records]
        results = iter(source.task.prepare_all([sample for sample in samples if isinstance(sample, Sample)]))
        outcomes = []
        for record, sample in zip(records, samples):
            place = Place(self._index, number, record.offset)
            if isinstance(sample, Sample):
                result = apply_error_policy(next(results), spec)
                outcomes.append(Outcome(result, record.key, shard, place, sample.notes, record.size))
            else:
                outcomes.append(Outcome(sample, record.key, shard, place))
        records.clear()
        return outcomes

    def fetch(self, place: Place) -> Outcome:
        """Prepare one sample again, out of turn."""
        entry = self._plan.entry(place.entry)
        if entry is None:
            raise StateError("Cannot resume: the state points past the end of the data. Is it this loader's state?")
        shards = self._source.shards
        try:
            with closing(shards.read(entry.shard, place.offset, ReadContext(self._spec.limits))) as records:
                return self._prepare_all(place.entry, entry, deque([next(records)]))[0]
        except ShardError as error:
            return Outcome(BadSample("lost_with_shard", str(error)), "", shards.label(entry.shard), place)

    def close(self) -> None:
        self._reader.close()


def apply_error_policy(result: Any, spec: LoaderSpec) -> Any:
    """Turn a task's failure into a skip, if the user asked for that."""
    if isinstance(result, TaskError) and spec.on_task_error == "skip":
        return BadSample("task_error", f"{type(result.__cause__).__name__}: {result.__cause__}")
    return result
