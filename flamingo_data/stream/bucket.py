"""Regroups a lane's examples into batches of one bucket each.

Examples wait undecoded. A full bucket is then decoded on the pool, and the results are grouped once more, so that
a batch that lost a corrupt clip waits for the next of its bucket. Waiting examples are saved as places.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Callable, NamedTuple

from flamingo_data.errors import FlamingoDataError, Skip
from flamingo_data.runtime.pool import Pool
from flamingo_data.state.positions import LanePosition, Place
from flamingo_data.stream.mix import Lane
from flamingo_data.stream.prepare import Outcome, apply_error_policy
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stats import Tally
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.task import BucketedTask, Sample, attempt

Bucket = tuple[Hashable, int]  # Its name and its batch size.


class _Group(NamedTuple):
    """One bucket's examples on their way through the pool, and the lane as it was when they left."""

    bucket: Bucket
    jobs: list[Callable[[], Outcome]]
    position: LanePosition
    tally: Tally


class _Waiting(dict[Bucket, list[Outcome]]):
    def add(self, bucket: Bucket, outcome: Outcome) -> None:
        self.setdefault(bucket, []).append(outcome)

    def pop_full(self, bucket: Bucket) -> list[Outcome] | None:
        size = bucket[1]
        if len(self.get(bucket, ())) < size:
            return None
        full, self[bucket] = self[bucket][:size], self[bucket][size:]
        if not self[bucket]:
            del self[bucket]
        return full

    def places(self) -> tuple[Place, ...]:
        return tuple(outcome.place for outcomes in self.values() for outcome in outcomes)


class BucketedLane:
    def __init__(self, lane: Lane, spec: LoaderSpec, pool: Pool, start: LanePosition, watchdog: Watchdog) -> None:
        self._lane, self._spec, self._pool, self._watchdog = lane, spec, pool, watchdog
        self._position, self._restored = start, False
        self._unfinished, self._finished = _Waiting(), _Waiting()
        self._groups: deque[_Group] = deque()
        #: The lane's own tally runs ahead of the batches.
        self.tally = Tally()

    def take(self) -> list[Outcome] | None:
        """The next batch. At the end of an evaluation pass, what is left in each bucket, and then None."""
        if not self._restored:
            self._restore()
        batch = None
        while not batch and self._look_ahead():
            group = self._groups.popleft()
            self._position = group.position._replace(taken=self._position.taken)
            self.tally.add(group.tally)
            for job in group.jobs:
                self._keep(self._finished, job(), group.bucket)
            batch = self._finished.pop_full(group.bucket)
        if not batch:
            self.tally.add(self._lane.tally.drain())
            batch = self._finished.pop(next(iter(self._finished))) if self._finished else None
        self._position = self._position._replace(taken=self._position.taken + 1, finished=self._finished.places())
        return batch

    def position(self) -> LanePosition:
        return self._position

    def _look_ahead(self) -> bool:
        while sum(len(group.jobs) for group in self._groups) <= 2 * self._pool.workers and (group := self._group()):
            self._groups.append(group)
        return bool(self._groups)

    def _group(self) -> _Group | None:
        full = None
        while not full and (outcome := self._lane.take()):
            bucket = self._task(outcome).bucket(outcome.result)
            self._unfinished.add(bucket, outcome)
            full = self._unfinished.pop_full(bucket)
        if not full:
            if not self._unfinished:
                return None
            bucket = next(iter(self._unfinished))
            full = self._unfinished.pop(bucket)
        jobs = [self._pool.submit(self._finish, outcome) for outcome in full]
        position = self._lane.position()._replace(unfinished=self._unfinished.places())
        return _Group(bucket, jobs, position, self._lane.tally.drain())

    def _finish(self, outcome: Outcome) -> Outcome:
        result = attempt(self._task(outcome).finish, outcome.result, Sample(outcome.key, {}, shard=outcome.shard))
        return outcome._replace(result=apply_error_policy(result, self._spec))

    def _keep(self, waiting: _Waiting, outcome: Outcome, bucket: Bucket | None) -> None:
        if isinstance(outcome.result, FlamingoDataError):
            raise outcome.result
        if isinstance(outcome.result, Skip):
            self.tally.skip(outcome.result, outcome.shard, outcome.key)
            self._watchdog.skipped(outcome.result, outcome.shard, outcome.key)
        elif bucket:
            waiting.add(bucket, outcome)
            self._watchdog.accepted()

    def _restore(self) -> None:
        def fetch(place: Place, finish: bool) -> tuple[Outcome, Bucket | None]:
            outcome = self._lane.feeds[place.source].fetch(place)
            if isinstance(outcome.result, (Skip, FlamingoDataError)):
                return outcome, None
            return self._finish(outcome) if finish else outcome, self._task(outcome).bucket(outcome.result)

        for waiting, places in (self._unfinished, self._position.unfinished), (self._finished, self._position.finished):
            for job in [self._pool.submit(fetch, place, waiting is self._finished) for place in places]:
                self._keep(waiting, *job())
        self._restored = True

    def _task(self, outcome: Outcome) -> BucketedTask:
        task = self._spec.sources[outcome.place.source].task
        assert isinstance(task, BucketedTask)
        return task
