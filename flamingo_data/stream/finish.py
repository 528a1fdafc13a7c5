"""Decodes the planned examples of packed rows, a few rows before they are needed.

An example that fails leaves its row, which stays even if it is then empty. So decoding moves no position, and `skip`
can leave it out.
"""

from __future__ import annotations

from collections import deque
from operator import add, le
from typing import Any, Callable, NamedTuple

from flamingo_data.errors import FlamingoDataError, Skip
from flamingo_data.state.positions import LanePosition
from flamingo_data.stream.balance import amounts_of
from flamingo_data.stream.pieces import too_large_for_row
from flamingo_data.stream.running import Result, finish_example
from flamingo_data.stream.spec import Lane, LoaderSpec
from flamingo_data.stream.stage import Item, Provenance, Stage
from flamingo_data.stream.stats import Stats
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.task import PackableTask, Planned


class _Decoding(NamedTuple):
    """A row while workers decode it, with the lane's position after it and the stats of making it."""

    row: Item
    #: For each example; None if it needs no decoding.
    jobs: list[Callable[[], Result] | None]
    position: LanePosition
    stats: Stats


class Finisher:
    def __init__(self, rows: Stage[Item], lane: Lane, *, task: PackableTask) -> None:
        self._rows, self._lane, self._task = rows, lane, task
        self._position, self._has_begun = rows.position(), False
        self._ahead: deque[_Decoding] = deque()
        self.stats = Stats()  # Its own, since the stats of `rows` run ahead.

    def take(self) -> Item | None:
        while self._look_ahead():
            row, jobs, self._position, stats = self._ahead.popleft()
            self._has_begun = True
            self.stats.add(stats)
            if self._lane.spec.is_dry_run:
                for origin in row.origins:
                    self._watchdog(origin).accepted()
                return row
            # Empty without a job, it has lost its shards since the state was saved, and need not keep its place.
            if (row := self._finished(row, jobs)).origins or any(jobs):
                return row
        self._position = self._rows.position()
        self.stats.add(self._rows.stats.drain())
        return None

    def position(self) -> LanePosition:
        return self._position

    def _watchdog(self, origin: Provenance) -> Watchdog:
        """Each source has its own, so that sound ones do not hide one whose files all fail to decode."""
        return self._lane.late_watchdog("finish", origin.source)

    def _look_ahead(self) -> bool:
        while self._wants_more() and (row := self._rows.take()):
            jobs = [*map(self._start, row.value, row.origins)]
            self._ahead.append(_Decoding(row, jobs, self._rows.position(), self._rows.stats.drain()))
        return bool(self._ahead)

    def _wants_more(self) -> bool:
        """Beyond the row that is due, the lane's part of the next batch, and enough to keep all workers busy."""
        workers, layout = self._lane.workers.count, self._lane.layout
        if not (self._ahead and workers and self._has_begun):  # The trainer waits for the first row.
            return not self._ahead
        examples = sum(len(each.jobs) for each in self._ahead) - len(self._ahead[0].jobs)
        return len(self._ahead) <= layout.rows_per_lane or examples * len(layout.own_lanes) < 2 * workers

    def _start(self, example: Any, origin: Provenance) -> Callable[[], Result] | None:
        is_wanted = isinstance(example, Planned) and not self._lane.spec.is_dry_run
        return self._lane.workers.submit(_finish, example, origin) if is_wanted else None

    def _finished(self, row: Item, jobs: list[Callable[[], Result] | None]) -> Item:
        budget, examples, origins = self._task.budget(), [], []
        used = [0] * len(budget)
        for example, origin, job in zip(row.value, row.origins, jobs):
            if job:
                example, notes, _ = self.stats.timed("prepare", job)
                self.stats.note(notes, self._lane.spec.sources[origin.source].name)
            if isinstance(example, FlamingoDataError):
                raise example
            if not isinstance(example, Skip):
                total = [*map(add, used, amounts_of(self._task, example))]
                if all(map(le, total, budget)):  # One that was prepared again may have grown, if its files changed.
                    used = total
                    examples.append(example)
                    origins.append(origin)
                    self._watchdog(origin).accepted()
                    continue
                example = too_large_for_row(self._task, example)
            skipped = example, self._lane.spec.label(origin), origin.key
            self.stats.skip(*skipped)
            self._watchdog(origin).skipped(*skipped)
        return Item(examples, tuple(origins))


def _finish(spec: LoaderSpec, planned: Planned, origin: Provenance) -> Result:
    task, skips = spec.sources[origin.source].task, spec.on_task_error == "skip"
    return finish_example(task, planned, key=origin.key, shard=spec.label(origin), skip_errors=skips)
