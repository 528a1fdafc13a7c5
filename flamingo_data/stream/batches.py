"""Puts one rank's lanes together, and makes batches from them."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, NamedTuple

from flamingo_data.errors import FlamingoDataError, TaskError
from flamingo_data.order.layout import Layout
from flamingo_data.order.mixing import Schedule
from flamingo_data.order.shards import EvaluationPlan, Plan, TrainingPlan
from flamingo_data.runtime.pool import Pool
from flamingo_data.state.positions import Position
from flamingo_data.stream.bucket import BucketedLane
from flamingo_data.stream.mix import Lane
from flamingo_data.stream.pack import PackedLane
from flamingo_data.stream.prepare import Feed, Outcome
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stats import Tally
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.task import PackableTask

Rows = list[list[Outcome]]
_EXAMPLES_PER_PACKED_ROW = 1.5  # Roughly, for documents. It only sizes the look-ahead.


class Delivery(NamedTuple):
    #: None if this rank's share of an evaluation pass holds nothing.
    batch: Any
    #: Where the stream stands after this batch.
    position: Position
    tally: Tally
    ends_pass: bool = False


def produce(spec: LoaderSpec, layout: Layout, position: Position, done: int) -> Generator[Delivery, None, None]:
    """Yield batches for ever, epoch after epoch, starting `done` batches into one."""
    with closing(Pool(spec.workers)) as pool:
        while True:
            with ExitStack() as feeds:
                stream = _Stream(spec, layout, position, pool, feeds)
                if spec.epoch_length is None:
                    yield from stream.evaluation_pass()
                else:
                    yield from islice(stream.batches(), None if spec.continues else spec.epoch_length - done)
            position, done = position.restarted(position.plan + spec.training), 0


class _Stream:
    def __init__(self, spec: LoaderSpec, layout: Layout, position: Position, pool: Pool, stack: ExitStack) -> None:
        self._spec, self._layout, self._pool, self._plan_number = spec, layout, pool, position.plan
        self._plans = [self._plan(index) for index in range(len(spec.sources))]
        self._watchdogs = [self._watchdog(index, position.is_fresh) for index in range(len(spec.sources))]
        self._lanes = [self._lane(number, position) for number in layout.own_lanes]
        for lane in self._lanes:
            for feed in lane.feeds:
                stack.callback(feed.close)

        starts = list(zip(self._lanes, (position.lanes[number] for number in layout.own_lanes)))
        self._late_watchdogs: list[Watchdog] = []
        self._packed: list[PackedLane] = []
        self._bucketed: list[BucketedLane] = []
        if spec.block_rows and isinstance(task := spec.collator, PackableTask):
            rows, shuffled = spec.block_rows, spec.training
            self._packed = [PackedLane(lane, task, rows, start.taken, shuffled) for lane, start in starts]
        elif spec.bucketed:
            watchdog = self._watchdog(0, position.is_fresh)  # For clips that turn out bad when they are decoded.
            self._late_watchdogs.append(watchdog)
            self._bucketed = [BucketedLane(lane, spec, pool, start, watchdog) for lane, start in starts]

    def _plan(self, source: int) -> Plan:
        spec = self._spec
        shards, key = len(spec.sources[source].shards), f"{spec.seed}/{self._plan_number}/{source}"
        if spec.training:
            return TrainingPlan(shards, self._layout.lanes, key, spec.resampled)
        return EvaluationPlan(shards, self._layout.lanes, key)

    def _watchdog(self, source: int, starting: bool) -> Watchdog:
        entries = self._plans[source].entries_per_pass if self._spec.training else None
        return Watchdog(self._spec.sources[source], entries, self._spec.limits, starting)

    def _lane(self, number: int, position: Position) -> Lane:
        spec, start, tally = self._spec, position.lanes[number], Tally()
        weights = [source.weight for source in spec.sources]
        feeds = [
            Feed(
                spec,
                source,
                self._plans[source],
                cursor,
                pool=self._pool,
                samples_ahead=self._samples_ahead(source, weights[source] / sum(weights) if spec.training else 1),
                watchdog=self._watchdogs[source],
                tally=tally,
            )
            for source, cursor in enumerate(start.cursors)
        ]
        schedule = Schedule(weights, number, self._layout.lanes) if spec.training and len(feeds) > 1 else None
        return Lane(feeds, schedule, start.turn, tally)

    def _samples_ahead(self, source: int, share: float) -> int:
        """Enough for the lane's part of the next batch or block if half is filtered, and to keep all workers busy."""
        rows = max(self._layout.rows_per_lane, _EXAMPLES_PER_PACKED_ROW * (self._spec.block_rows or 0))
        job_size = self._spec.sources[source].task.samples_per_job
        return math.ceil(2 * share * max(rows, self._pool.workers * job_size / len(self._layout.own_lanes)))

    def batches(self) -> Generator[Delivery, None, None]:
        # Lanes take turns until one finds a usable sample, so that one bad shard is not mistaken for bad data.
        for source, watchdog in enumerate(self._watchdogs):
            while watchdog.starting and all(lane.feeds[source].pass_unusable() for lane in self._lanes):
                pass
            watchdog.starting = False
        while True:
            yield self._delivery(self._rows())

    def evaluation_pass(self) -> Generator[Delivery, None, None]:
        """Looks one batch ahead, so that the last one can say that it is, and carry the last skips."""
        delivery = self._delivery(self._rows())
        while delivery.batch is not None and (following := self._delivery(self._rows())).batch is not None:
            yield delivery
            delivery = following
        if delivery.batch is not None:
            delivery.tally.add(following.tally)
        for watchdog in (*self._watchdogs, *self._late_watchdogs):
            watchdog.pass_ended(self._layout.world_size == 1)
        yield delivery._replace(ends_pass=True)

    def _rows(self) -> Rows:
        turns = range(self._layout.rows_per_lane)
        if self._bucketed:
            behind = min(self._bucketed, key=lambda lane: lane.position().taken)
            return [[outcome] for outcome in behind.take() or ()]
        if self._packed:
            return [row for _ in turns for lane in self._packed if (row := lane.take())]
        return [[outcome] for _ in turns for lane in self._lanes if (outcome := lane.take())]

    def _delivery(self, rows: Rows) -> Delivery:
        tally = Tally()
        counters: Sequence[Lane | BucketedLane] = self._bucketed or self._lanes
        for counter in counters:
            tally.add(counter.tally.drain())
        names = [source.name for source in self._spec.sources]
        tally.delivered.update(names[item.place.source] for row in rows for item in row if item.is_first_piece)
        lanes: Sequence[Lane | PackedLane | BucketedLane] = self._bucketed or self._packed or self._lanes
        positions = {number: lane.position() for number, lane in zip(self._layout.own_lanes, lanes)}
        return Delivery(self._collate(rows) if rows else None, Position(self._plan_number, positions), tally)

    def _collate(self, rows: Rows) -> Any:
        task = self._spec.collator
        try:
            if self._packed and isinstance(task, PackableTask):
                batch = task.collate_packed([[outcome.result for outcome in row] for row in rows])
            else:
                batch = task.collate([row[0].result for row in rows])
            if batch is None:
                raise TypeError("it returned None")
        except FlamingoDataError:
            raise
        except Exception as error:
            raise TaskError(
                f"{type(task).__name__}.collate failed on the batch that starts with sample {rows[0][0].key!r} of "
                f"shard {rows[0][0].shard}: {type(error).__name__}: {error}"
            ) from error
        return batch
