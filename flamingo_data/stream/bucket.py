"""Regroups a lane's examples into batches of one bucket each.

Examples wait undecoded. A full bucket is then decoded by the workers, and the results are grouped once more, so that
a batch that lost a corrupt clip waits for the next of its bucket. Waiting examples are saved as addresses.

To balance ranks, a lane fills a block of batches before it gives one, and all lanes give theirs in one order of cost.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, Callable, NamedTuple

from flamingo_data.errors import FlamingoDataError, Skip
from flamingo_data.order.balancing import turn_of
from flamingo_data.state.positions import LanePosition, SampleAddress
from flamingo_data.stream.running import finish_example
from flamingo_data.stream.spec import Lane, LoaderSpec
from flamingo_data.stream.stage import Item, Provenance, Stage
from flamingo_data.stream.stats import Stats
from flamingo_data.task import BucketedTask

Bucket = tuple[Hashable, int]  # Its name and its batch size.
_Finished = tuple[Item, Sequence[str]]  # An example and its notes.

_BLOCK_BATCHES = 16
_MOST_GROUPS_AHEAD = 32


class _Group(NamedTuple):
    """One batch's examples while workers decode them, with the lane's position and stats when they were sent."""

    bucket: Bucket
    jobs: list[Callable[[], _Finished]]
    position: LanePosition
    unfinished: list[SampleAddress]
    stats: Stats


class _ByBucket(dict[Bucket, list[Item]]):
    """The examples that wait in each bucket."""

    def pop_full(self, bucket: Bucket) -> list[Item] | None:
        _, size = bucket
        if len(self.get(bucket, ())) < size:
            return None
        full, self[bucket] = self[bucket][:size], self[bucket][size:]
        if not self[bucket]:
            del self[bucket]
        return full

    def full(self) -> list[Bucket]:
        """Each bucket, once for every batch that it could give."""
        return [(name, size) for (name, size), items in self.items() for _ in range(len(items) // size)]

    def addresses(self) -> list[SampleAddress]:
        return [item.origins[0].address_without_extent for items in self.values() for item in items]


class Bucketer:
    """A stage whose items are whole batches. At the end of a finite stream, partly filled buckets come too."""

    def __init__(self, examples: Stage[Item], lane: Lane, *, balances: bool) -> None:
        self._examples, self._lane, self._watchdog = examples, lane, lane.late_watchdog("bucket", 0)
        self._step: int = lane.saved.get("grouped_for", lane.step)
        held, count = lane.saved.get("held", []), lane.saved.get("bucket", 0)
        self._last = _Group((None, 0), [], self._upstream(), held[:count], Stats())
        self._decoded: list[SampleAddress] = held[count:]
        self._unfinished, self._finished, self._is_restored = _ByBucket(), _ByBucket(), False
        self._groups: deque[_Group] = deque()
        self._block = _BLOCK_BATCHES if balances and lane.layout.lanes > 1 else 1
        # The number of each coming group among the lane's batches. A group that gives none is allowed for only after
        # all that may be under way, so that the workers change nothing.
        self._turns = deque[int](lane.saved.get("turns", range(_MOST_GROUPS_AHEAD)), _MOST_GROUPS_AHEAD)
        self.stats = Stats()  # Its own, since the stats of `examples` run ahead of the batches.

    def take(self) -> list[Item] | None:
        if not self._is_restored:
            self._restore(self._last.unfinished, self._decoded)
        batch = None
        while not batch and self._look_ahead():
            bucket, jobs, _, _, stats = group = self._groups.popleft()
            self._last = group._replace(jobs=[])
            self.stats.add(stats)
            for job in jobs:
                item, notes = self.stats.timed("prepare", job)
                self.stats.note(notes, self._lane.spec.sources[item.origins[0].source].name)
                self._keep(self._finished, item, bucket)
            batch = self._finished.pop_full(bucket)
            self._turns.append(self._turns[-1] + bool(batch))
        if not batch:
            self.stats.add(self._examples.stats.drain())
            batch = self._finished.pop(next(iter(self._finished))) if self._finished else None
        self._decoded = self._finished.addresses()
        return batch

    def position(self) -> LanePosition:
        unfinished, turns = self._last.unfinished, {"turns": [*self._turns]} if self._block > 1 else {}
        return {**self._last.position, **turns, "bucket": len(unfinished), "held": [*unfinished, *self._decoded]}

    def _upstream(self) -> LanePosition:
        return {**self._examples.position(), "grouped_for": self._step}

    def _look_ahead(self) -> bool:
        most = 2 * self._lane.workers.count
        while len(self._groups) < _MOST_GROUPS_AHEAD and sum(len(group.jobs) for group in self._groups) <= most:
            if not (group := self._group(self._turns[len(self._groups)])):
                break
            self._groups.append(group)
        return bool(self._groups)

    def _group(self, turn: int) -> _Group | None:
        # Groups are formed ahead by as many as there are workers, so their step is counted and not read off the lane.
        ready, self._lane.step = self._unfinished.full(), self._step
        while len(ready) < self._block - turn % self._block and (item := self._examples.take()):
            _, size = bucket = self._bucket(item)
            self._unfinished.setdefault(bucket, []).append(item)
            if not len(self._unfinished[bucket]) % size:
                ready = self._unfinished.full()
        if not self._unfinished:
            return None
        if ready:
            bucket = sorted(ready, key=self._cost)[turn_of(len(ready), self._lane.spec.seed, turn)]
        else:
            bucket = next(iter(self._unfinished))
        full = self._unfinished.pop_full(bucket) or self._unfinished.pop(bucket)
        jobs, stats = list(map(self._start_finishing, full)), self._examples.stats.drain()
        self._step += len(self._lane.layout.own_lanes)
        return _Group(bucket, jobs, self._upstream(), self._unfinished.addresses(), stats)

    def _start_finishing(self, item: Item) -> Callable[[], _Finished]:
        return self._lane.workers.submit(_finish, item.value, item.origins[0])

    def _keep(self, waiting: _ByBucket, item: Item, bucket: Bucket | None = None) -> None:
        if isinstance(item.value, FlamingoDataError):
            raise item.value
        if isinstance(item.value, Skip):
            skipped = item.value, self._lane.spec.label(item.origins[0]), item.origins[0].key
            self.stats.skip(*skipped)
            self._watchdog.skipped(*skipped)
        else:
            waiting.setdefault(bucket or self._bucket(item), []).append(item)
            self._watchdog.accepted()

    def _restore(self, unfinished: list[SampleAddress], finished: list[SampleAddress]) -> None:
        fetches = [self._lane.fetch(address) for address in (*unfinished, *finished)]
        for fetch in fetches[: len(unfinished)]:
            self._keep(self._unfinished, fetch().items[0])
        decoded = _ByBucket()
        for fetch in fetches[len(unfinished) :]:
            self._keep(decoded, fetch().items[0])
        jobs = [(self._start_finishing(item), bucket) for bucket, items in decoded.items() for item in items]
        for job, bucket in jobs:
            item, _ = job()
            self._keep(self._finished, item, bucket)
        self._is_restored = True

    def _bucket(self, item: Item) -> Bucket:
        return self._task(item).bucket(item.value)

    def _cost(self, bucket: Bucket) -> int:
        item = self._unfinished[bucket][0]
        return self._task(item).batch_cost(item.value)

    def _task(self, item: Item) -> BucketedTask:
        task = self._lane.spec.sources[item.origins[0].source].task
        assert isinstance(task, BucketedTask)
        return task


def _finish(spec: LoaderSpec, unfinished: Any, origin: Provenance) -> _Finished:
    task, skips = spec.sources[origin.source].task, spec.on_task_error == "skip"
    example, notes, _ = finish_example(task, unfinished, key=origin.key, shard=spec.label(origin), skip_errors=skips)
    return Item(example, (origin,)), notes
