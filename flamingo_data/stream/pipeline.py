"""Chains the stages of one rank's lanes, and makes batches from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from flamingo_data.errors import FlamingoDataError, TaskError
from flamingo_data.order.layout import Layout
from flamingo_data.order.mixing import Schedule
from flamingo_data.state.positions import START, LanePosition, Position
from flamingo_data.stream.mix import Mixer
from flamingo_data.stream.prepare import Preparer
from flamingo_data.stream.read import Reader
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stage import Item, Lane, Stage, Workers
from flamingo_data.stream.stats import Tally
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.stream.windows import ReadAhead


class Assignment(NamedTuple):
    """The stream that one rank is to make."""

    spec: LoaderSpec
    layout: Layout
    position: Position
    #: How many batches into an epoch that is.
    done: int


class Delivery(NamedTuple):
    #: None if this rank's share of an evaluation pass holds nothing.
    batch: Any
    #: Where the stream stands after this batch.
    position: Position
    tally: Tally
    ends_pass: bool = False


def produce(assignment: Assignment, workers: Workers) -> Generator[Delivery, None, None]:
    """Yield batches for ever, epoch after epoch."""
    spec, layout, position, done = assignment
    while True:
        with ExitStack() as readers:
            pipeline = _Pipeline(spec, layout, position, workers, readers)
            if spec.epoch_length is None:
                yield from pipeline.one_pass()
            else:
                yield from islice(pipeline.endless(), None if spec.continues else spec.epoch_length - done)
        position, done = Position.fresh(position.plan + spec.training), 0


class _Pipeline:
    def __init__(self, spec: LoaderSpec, layout: Layout, saved: Position, workers: Workers, stack: ExitStack) -> None:
        self._spec, self._layout, self._plan, self._workers, self._stack = spec, layout, saved.plan, workers, stack
        window = spec.window_samples, max(1, spec.window_bytes // len(spec.sources))
        self._orders = [
            spec.order(len(source.shards), layout.lanes, f"{spec.seed}/{saved.plan}/{index}", *window)
            for index, source in enumerate(spec.sources)
        ]
        self._watchdogs: list[Watchdog] = []
        for index in range(len(spec.sources)):
            self._watch(index, saved.is_fresh)
        self._late_watchdog = cache(lambda: self._watch(0, saved.is_fresh))
        self._preparers: list[list[Preparer]] = []
        self._lanes = {number: self._chain(number, saved.of(number)) for number in layout.own_lanes}
        self._gatherer = spec.batching.gatherer(self._lanes, layout, saved)

    def _watch(self, source: int, starting: bool) -> Watchdog:
        slices = self._orders[source].slices_per_pass if self._spec.training else None
        self._watchdogs.append(Watchdog(self._spec.sources[source], slices, self._spec.limits, starting))
        return self._watchdogs[-1]

    def _chain(self, number: int, saved: LanePosition) -> Stage[Any]:
        spec, workers, tally, preparers = self._spec, self._workers, Tally(), list[Preparer]()
        for index, cursor in enumerate(saved.get("read", [START] * len(spec.sources))):
            order = self._orders[index]
            ahead = self._stack.enter_context(
                closing(ReadAhead(spec.sources[index].shards, order, spec.limits, workers))
            )
            reader = Reader(order, number, cursor, ahead, tally)
            preparers.append(Preparer(reader, spec, index, self._layout, workers, self._watchdogs[index]))
        self._preparers.append(preparers)
        weights = [source.weight for source in spec.sources]
        schedule = Schedule(weights, number, self._layout.lanes) if spec.training and len(weights) > 1 else None
        stage: Stage[Any] = Mixer(preparers, saved, schedule)
        lane = Lane(spec, workers, saved, lambda address: preparers[address[0]].fetch(address), self._late_watchdog)
        for make_stage in spec.batching.stages:
            stage = make_stage(stage, lane)
        return stage

    def endless(self) -> Generator[Delivery, None, None]:
        # Lanes take turns until one finds a usable sample, so that one bad shard is not mistaken for bad data.
        for watchdog, preparers in zip(self._watchdogs, zip(*self._preparers)):
            while watchdog.starting and all(preparer.pass_unusable() for preparer in preparers):
                pass
            watchdog.starting = False
        while True:
            yield self._delivery()

    def one_pass(self) -> Generator[Delivery, None, None]:
        """Looks one batch ahead, so that the last one can say that it is, and carry the last skips."""
        delivery = self._delivery()
        while delivery.batch is not None and (following := self._delivery()).batch is not None:
            yield delivery
            delivery = following
        if delivery.batch is not None:
            delivery.tally.add(following.tally)
        for watchdog in self._watchdogs:
            watchdog.pass_ended(self._layout.world_size == 1)
        yield delivery._replace(ends_pass=True)

    def _delivery(self) -> Delivery:
        rows, tally = self._gatherer.take() or [], Tally()
        for lane in self._lanes.values():
            tally.add(lane.tally.drain())
        counts = Counter(origin.source for row in rows for origin in row.origins if not origin.piece)
        for source, count in counts.items():
            tally.delivered[self._spec.sources[source].name] += count
        return Delivery(self._collate(rows) if rows else None, Position(self._plan, self._gatherer.position()), tally)

    def _collate(self, rows: list[Item]) -> Any:
        try:
            batch = self._spec.batching.collate([row.value for row in rows])
            if batch is None:
                raise TypeError("it returned None")
        except FlamingoDataError:
            raise
        except Exception as error:
            first = rows[0].origins[0]
            raise TaskError(
                f"{type(self._spec.collator).__name__}.collate failed on the batch that starts with sample "
                f"{first.key!r} of shard {self._spec.label(first)}: {type(error).__name__}: {error}"
            ) from error
        return batch
