"""Chains the stages of one rank's lanes, and makes batches from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

from flamingo_data.batch import SampleInBatch
from flamingo_data.errors import FlamingoDataError, NoUsableDataError, TaskError
from flamingo_data.order.layout import Layout
from flamingo_data.order.passes import START
from flamingo_data.state.phases import Phase
from flamingo_data.state.positions import LanePosition, Position
from flamingo_data.stream.carry import CarryOver
from flamingo_data.stream.filler import without_loss_from
from flamingo_data.stream.prepare import Preparer
from flamingo_data.stream.read import SourceReader
from flamingo_data.stream.refetch import Refetcher
from flamingo_data.stream.spec import Lane, LoaderSpec
from flamingo_data.stream.stage import Item, Stage, Workers
from flamingo_data.stream.stats import Stats
from flamingo_data.stream.tokens import weigh_and_count
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.stream.windows import ReadAhead

Samples = list[SampleInBatch]


class CollatedBatch(NamedTuple):
    batch: Any
    samples: Samples
    #: The kinds of media for which it has a stand-in.
    stand_ins: Sequence[str]
    rows: int
    #: See `BatchInfo.weight`.
    weight: float


class StreamSpec(NamedTuple):
    """All that is needed to produce one rank's batches from a position on."""

    spec: LoaderSpec
    phase: Phase
    layout: Layout
    position: Position
    #: The batches of the current epoch that come before `position`.
    done: int


class PositionedBatch(NamedTuple):
    """A batch, with the position after it and the stats of making it. The loader adopts both on receiving it."""

    #: None if this rank's share of an evaluation pass holds nothing.
    batch: Any
    #: Where the stream stands after this batch.
    position: Position
    stats: Stats
    samples: Samples
    #: The rows before any filler.
    real_rows: int
    rows: int = 0
    weight: float = 0
    ends_pass: bool = False
    #: At the end of a pass, a batch of filler for the steps that other ranks have left.
    filler_batch: CollatedBatch | None = None


def produce(stream: StreamSpec, workers: Workers) -> Generator[PositionedBatch, None, None]:
    """Yield batches for ever, epoch after epoch."""
    spec, phase, layout, position, done = stream
    while True:
        with ExitStack() as readers:
            pipeline = _Pipeline(StreamSpec(spec, phase, layout, position, done), workers, readers)
            if spec.epoch_length is None:
                yield from pipeline.one_pass()
            else:
                yield from islice(pipeline.endless(), None if spec.continues else spec.epoch_length - done)
        position, done = Position.fresh(position.order_epoch + spec.training, pipeline.step), 0


class _Pipeline:
    """The stages of all of a rank's lanes, built at one position."""

    def __init__(self, stream: StreamSpec, workers: Workers, stack: ExitStack) -> None:
        spec, phase, layout, saved, _ = stream
        self._spec, self._layout, self._saved, self._workers, self._stack = spec, layout, saved, workers, stack
        self._orders, self.step = phase.orders(spec.seed, saved), saved.step
        self._phase = phase
        self._last_row: Item | None = None
        self._watchdogs: list[Watchdog] = []
        for index in range(len(spec.sources)):
            self._watch(index)
        self._late_watchdog = cache(lambda stage, source: self._watch(source))
        self._preparers: list[list[Preparer]] = []
        self._lanes: list[Lane] = []
        self._chains = {number: self._chain(number, saved.of(number)) for number in layout.own_lanes}
        self._gatherer = spec.batching.gatherer(self._chains, layout, saved)

    def _watch(self, source: int) -> Watchdog:
        slices = len(self._orders[source].grid) if self._spec.epoch_length else None
        spec = self._spec.sources[source]
        self._watchdogs.append(Watchdog(spec.name, spec.task, slices, self._spec.limits, self._saved.is_fresh))
        return self._watchdogs[-1]

    def _chain(self, number: int, saved: LanePosition) -> Stage[Any]:
        spec, workers, stats, preparers = self._spec, self._workers, Stats(), list[Preparer]()
        for index, cursor in enumerate(saved.get("read", [START] * len(spec.sources))):
            ahead = self._stack.enter_context(closing(ReadAhead(spec, index, self._orders[index], workers)))
            reader = SourceReader(self._orders[index], number, cursor, ahead, stats)
            preparers.append(Preparer(reader, spec, index, self._layout, workers, self._watchdogs[index]))
        again, watch = Refetcher(spec, self._orders, workers), self._late_watchdog
        lane = Lane(spec, self._layout, self._orders, workers, saved, again.fetch, again.expect, watch, self.step)
        self._preparers.append(preparers)
        self._lanes.append(lane)
        stage: Stage[Any] = spec.mixer(preparers, lane, number)
        for make_stage in (*[CarryOver] * ("carried" in saved), *spec.batching.stages):
            stage = make_stage(stage, lane)
        return stage

    def endless(self) -> Generator[PositionedBatch, None, None]:
        # Lanes take turns until one finds a usable sample, so that one bad shard is not mistaken for bad data.
        for watchdog, preparers in zip(self._watchdogs, zip(*self._preparers)):
            while watchdog.starting and all(preparer.drop_unusable() for preparer in preparers):
                pass
            watchdog.starting = False
        while True:
            yield self._next_output()

    def one_pass(self) -> Generator[PositionedBatch, None, None]:
        """Yield the batches of a finite pass.

        It works one batch ahead, to mark the last and add the final skips to it.
        """
        output = self._next_output()
        while output.batch is not None and (following := self._next_output()).batch is not None:
            yield output
            output = following
        if output.batch is not None:
            output.stats.add(following.stats)
        for watchdog in self._watchdogs:
            watchdog.pass_ended(self._layout.world_size == 1)
        needs_filler = self._spec.fills and self._layout.world_size > 1
        filler = self._batch([], self._any_row(), Stats()) if needs_filler else None
        yield output._replace(ends_pass=True, filler_batch=filler)

    def _any_row(self) -> Item:
        """A row to use as filler. A rank that has had none takes the first row of any rank's pass."""
        for rank in range(self._layout.world_size):
            if self._last_row:
                break
            start = StreamSpec(self._spec, self._phase, replace(self._layout, rank=rank), Position.fresh(0), 0)
            with ExitStack() as readers:
                self._last_row = next(iter(_Pipeline(start, self._workers, readers)._gatherer.take() or ()), None)
        if not self._last_row:
            raise NoUsableDataError("No rank has a usable sample. 'flamingo-data validate --deep' says why.")
        return self._last_row

    def _next_output(self) -> PositionedBatch:
        for lane in self._lanes:
            lane.step = self.step
        rows, stats = self._gatherer.take() or [], Stats()
        for chain in self._chains.values():
            stats.add(chain.stats.drain())
        counts = Counter(origin.source for row in rows for origin in row.origins if not origin.piece)
        for source, count in counts.items():
            stats.delivered[self._spec.sources[source].name] += count
        self.step += bool(rows)
        position = self._saved._replace(lanes=self._gatherer.position(), step=self.step)
        if not rows:
            return PositionedBatch(None, position, stats, [], 0)
        rows = [_joined(rows)] if self._spec.batching.joins_rows else rows
        self._last_row = rows[-1] if self._spec.fills else None
        made = stats.timed("collate", partial(self._batch, rows, self._last_row, stats))
        stats.stand_ins.update(made.stand_ins)
        return PositionedBatch(made.batch, position, stats, made.samples, len(rows), made.rows, made.weight)

    @property
    def _fills_batches(self) -> bool:
        """Whether a short batch gets filler rows. A lone rank needs none, so it trains on none that has no labels."""
        task, is_alone = self._spec.collator, self._spec.training and self._layout.world_size == 1
        return task.fills_batches and not (is_alone and task.is_built_in and not task.has_weighted_labels)

    def _batch(self, rows: list[Item], filler: Item | None, stats: Stats) -> CollatedBatch:
        filler = filler if self._fills_batches or not rows else None
        size = 1 if self._spec.batching.joins_rows else self._layout.batch_size or 1
        full = [*rows, *[filler] * (size - len(rows))] if filler else rows
        batch, lacking = self._collate(full), self._spec.batching.lacking
        stand_ins = lacking([row.value for row in full]) if lacking and not self._spec.is_dry_run else ()
        batch = without_loss_from(batch, len(rows)) if len(full) > len(rows) else batch
        samples, weight = weigh_and_count(batch, full, len(rows), self._spec, stats)
        return CollatedBatch(batch, samples, stand_ins, len(full), weight)

    def _collate(self, rows: list[Item]) -> Any:
        try:
            batch = () if self._spec.is_dry_run else self._spec.batching.collate([row.value for row in rows])
            if batch is None:
                raise TypeError("it returned None")
        except FlamingoDataError:
            raise
        except Exception as error:
            first = next((origin for row in rows for origin in row.origins), None)
            start = f"sample {first.key!r} of shard {self._spec.label(first)}" if first else "an empty row"
            raise TaskError(
                f"{type(self._spec.collator).__name__}.collate failed on the batch that starts with {start}: "
                f"{type(error).__name__}: {error}"
            ) from error
        return batch


def _joined(rows: list[Item]) -> Item:
    """Packed rows as one. In a dry run they may have no values."""
    examples = [example for row in rows for example in row.value or ()]
    return Item(examples, tuple(origin for row in rows for origin in row.origins))
