"""Records go out to the workers in jobs, and the accepted examples come back in order."""

from __future__ import annotations

from collections import deque
from contextlib import closing
from typing import Any, Callable

from flamingo_data.errors import BadSample, FlamingoDataError, ShardError, Skip, StateError
from flamingo_data.order.layout import Layout
from flamingo_data.order.slices import ShardSlice
from flamingo_data.sources.records import Record
from flamingo_data.state.positions import Cursor, LanePosition, SampleAddress
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.read import Found, Reader, SliceEnd
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stage import Item, Provenance, Workers
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.task import TaskInput, run_task

# Plain tuples, since they are made for every sample and may be pickled.
_Result = tuple[Any, Any, int]  # What `run_task` gives.
_Step = tuple[Any, Cursor]  # An `Provenance`'s fields and a slice, or a `SliceEnd`; and the cursor that follows.


class Preparer:
    """One source in one lane."""

    def __init__(
        self, reader: Reader, spec: LoaderSpec, source: int, layout: Layout, workers: Workers, watchdog: Watchdog
    ) -> None:
        self._reader, self._spec, self._source, self._order = reader, spec, source, reader.order
        self._workers, self._watchdog, self.tally = workers, watchdog, reader.tally
        self._job_size, self._jobs_ahead = spec.look_ahead(source, layout)
        self._cursor = reader.cursor()
        self._jobs: deque[tuple[deque[_Step], Callable[[], list[_Result]]]] = deque()
        self._steps: deque[_Step] = deque()
        self._results: deque[_Result] = deque()
        self._fruitful: set[ShardSlice] = set()

    def take(self) -> Item | None:
        while self.pass_unusable():
            pass
        if not self._steps:
            return None
        (origin, part), self._cursor = self._steps.popleft()
        value = self._counted_result()
        if isinstance(value, FlamingoDataError):
            raise value
        self._fruitful.add(part)
        self._watchdog.accepted()
        # Going on to the slice's next good sample puts a shard's last skips, and its fault, in the account on time.
        while part in self._fruitful and self.pass_unusable():
            pass
        return Item(value, (origin,))

    def position(self) -> LanePosition:
        return {"read": self._cursor}

    def pass_unusable(self) -> bool:
        """If the next step of the stream is a skip or the end of a slice, count it and return True."""
        if not (self._steps or self._refill()):
            return False
        step, cursor = self._steps[0]
        if type(step) is SliceEnd:
            self._end_slice(step)
        elif isinstance(self._results[0][0], Skip):
            skipped = self._counted_result(), self._spec.label(step[0]), step[0].key
            self.tally.skip(*skipped)
            self._watchdog.skipped(*skipped)
        else:
            return False
        self._steps.popleft()
        self._cursor = cursor
        return True

    def fetch(self, address: SampleAddress) -> Callable[[], Item]:
        """Start to prepare one sample again, out of turn."""
        _, visit, offset = address
        shard, shards = self._order.shard_of(visit), self._spec.sources[self._source].shards
        if shard is None:
            raise StateError("Cannot resume: the state points past the end of the data. Is it this loader's state?")

        def read() -> Callable[[], Item]:
            try:
                with closing(shards.read(shard, offset, ReadContext(self._spec.limits))) as records:
                    record = next(records)
            except ShardError as error:
                lost = Item(BadSample("lost_with_shard", str(error)), (Provenance(*address, shard, ""),))
                return lambda: lost
            wait = self._workers.submit(_prepare, self._source, [(record, shard, self._order.random_key(visit))])
            return lambda: Item(wait()[0][0], (Provenance(*address, shard, record.key),))

        wait_for_record = self._workers.read(read)
        return lambda: wait_for_record()()

    def _counted_result(self) -> Any:
        value, notes, size = self._results.popleft()
        self.tally.bytes_read += size
        if notes:
            self.tally.notes.update(notes)
        return value

    def _end_slice(self, end: SliceEnd) -> None:
        if end.fault:
            if self._spec.on_shard_error == "raise":
                raise end.fault
            self.tally.shard_error(end.fault)
        if not (end.was_resumed or end.part in self._fruitful):
            self._watchdog.barren(end.part, end.fault)
        self._fruitful.discard(end.part)

    def _refill(self) -> bool:
        self._submit(may_wait=not self._jobs)
        if not self._jobs:
            return False
        self._steps, wait = self._jobs.popleft()
        self._submit(may_wait=False)
        self._results = deque(wait())
        return True

    def _submit(self, may_wait: bool) -> None:
        reader, random_key = self._reader, self._order.random_key
        while len(self._jobs) < self._jobs_ahead:
            steps: deque[_Step] = deque()
            inputs = []
            while len(steps) < self._job_size and (may_wait or reader.is_ready()) and (step := reader.take()):
                if type(step) is Found:
                    record, part = step
                    inputs.append((record, part.shard, random_key(part.visit)))
                    origin = Provenance(self._source, part.visit, record.offset, part.shard, record.key)
                    steps.append(((origin, part), reader.cursor()))
                else:
                    steps.append((step, reader.cursor()))
                may_wait = False
            if not steps:
                return
            self._jobs.append((steps, self._workers.submit(_prepare, self._source, inputs) if inputs else list))


def _prepare(spec: LoaderSpec, index: int, records: list[tuple[Record, int, str]]) -> list[_Result]:
    """Runs on a worker, and empties `records`, since their bytes may be large."""
    source = spec.sources[index]
    inputs = [TaskInput(record, source.shards.label(shard), f"{key}/{record.offset}") for record, shard, key in records]
    records.clear()
    skips = spec.on_task_error == "skip"
    results = run_task(
        source.task, inputs, members=source.members, limits=spec.limits, training=spec.training, skip_errors=skips
    )
    return [(value, notes, size) for value, notes, size in results]
