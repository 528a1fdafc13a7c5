"""How much more than the mean the busiest rank of a planned run has to do in a step.

Running every rank would take as long as training. So the costs of some real examples are drawn at random, and go
through the loader's own packer or buckets, in enough lanes to stand for all.
"""

from __future__ import annotations

import random
from collections.abc import Generator, Hashable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from flamingo_data.config.batching import grouping_stages
from flamingo_data.loader import LoaderControl
from flamingo_data.order.layout import Layout
from flamingo_data.runtime.pool import Pool
from flamingo_data.state.positions import LanePosition, Position
from flamingo_data.stream.balance import amounts_of
from flamingo_data.stream.gather import RowsInTurn
from flamingo_data.stream.pieces import pieces_of
from flamingo_data.stream.pipeline import StreamSpec, produce
from flamingo_data.stream.refetch import Refetcher
from flamingo_data.stream.spec import Batching, Lane
from flamingo_data.stream.stage import Item, Provenance, Stage
from flamingo_data.stream.stats import Stats
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.task import BucketedTask, PackableTask, Planned, Sample

_MOST_EXAMPLES = 2000
_MOST_LANES, _STEPS = 16, 64


def estimate_imbalance(control: LoaderControl, layout: Layout, examples: int) -> dict[str, float]:
    """For each kind of cost, the busiest rank's over the mean. Empty without packing or buckets, or for one rank."""
    spec = control.spec
    if layout.world_size == 1 or not spec.batching.stages:
        return {}
    with closing(dry_items(control, replace(spec.batching, stages=(), gatherer=RowsInTurn))) as items:
        values = (item.value for item in islice(items, min(examples, _MOST_EXAMPLES)))
        if spec.batching.packs:
            task: Any = _PackedCosts(cast(PackableTask, spec.collator))
        else:
            task = _BucketCosts(cast(BucketedTask, spec.collator))
        costs = [cost for value in values for cost in task.costs_of(value)]
    lanes = np.array([_lane_costs(control, task, costs, layout, n) for n in range(min(layout.lanes, _MOST_LANES))])
    chosen = np.arange(layout.lanes).reshape(layout.world_size, -1)
    if layout.lanes > len(lanes):
        chosen = np.random.default_rng(0).integers(len(lanes), size=chosen.shape)
    by_rank = lanes[chosen].reshape(*chosen.shape, -1, layout.rows_per_lane, len(task.names)).sum((1, 3))
    return {name: imbalance(each) for name, each in zip(task.names, np.moveaxis(by_rank, 2, 0)) if each.any()}


def imbalance(costs: NDArray[Any]) -> float:
    """`costs` is (ranks, steps)."""
    return float(costs.max(0).sum() / costs.mean(0).sum())


def dry_items(control: LoaderControl, batching: Batching) -> Generator[Item, None, None]:
    """What these stages give from the start of an endless run, with no more decoding than `skip` does."""
    items = list[Item]()
    tapped = replace(batching, stages=[*batching.stages, partial(_Tap, items)])
    spec = replace(control.spec, batching=tapped, is_dry_run=True)
    stream = StreamSpec(spec, control.phase, control.layout, Position.fresh(0), 0)
    with closing(Pool(spec)) as pool, closing(produce(stream, pool)) as batches:
        for _ in batches:
            yield from items
            items.clear()


def row_costs(costs: Sequence[Sequence[int]]) -> tuple[int, int]:
    """From those of its examples: a row's images or patches, and the sum of their squared lengths."""
    return sum(cost[-1] for cost in costs), sum(cost[0] ** 2 for cost in costs)


def _lane_costs(control: LoaderControl, task: Any, costs: list[Any], layout: Layout, number: int) -> list[Any]:
    spec = replace(control.spec, sources=[replace(control.spec.sources[0], task=task)], workers=0, is_dry_run=True)
    pool, watchdog = Pool(spec), Watchdog("", task, None, spec.limits, starting=False)
    again = Refetcher(spec, (), pool)
    lane = Lane(spec, layout, (), pool, {}, again.fetch, again.expect, lambda *_: watchdog, 0)
    stage: Stage[Any] = _Draws(costs, number)
    for make_stage in grouping_stages(control.config, task):
        stage = make_stage(stage, lane)
    rows = -(-_STEPS // layout.rows_per_lane) * layout.rows_per_lane
    start = control.config.packs.block_rows if control.config.packs else 0  # A run's first blocks are shorter.
    return [task.total(stage.take()) for _ in range(start + rows)][start:]


class _Tap:
    """A stage that also puts what it passes on into a list."""

    def __init__(self, items: list[Item], before: Stage[Item], lane: Lane) -> None:
        self._items, self._before, self.stats, self.position = items, before, before.stats, before.position

    def take(self) -> Item | None:
        if item := self._before.take():
            self._items.append(item)
        return item


class _Draws:
    """A stage that gives some values at random, without end."""

    def __init__(self, values: Sequence[Any], seed: int) -> None:
        self._values, self._random, self.stats = values, random.Random(seed), Stats()

    def take(self) -> Item:
        return Item(self._random.choice(self._values), (Provenance(0, 0, self._random.getrandbits(32), 0, 0, ""),))

    def position(self) -> LanePosition:
        return {}


class _PackedCosts(PackableTask):
    """Packs costs as a task packs its examples."""

    names = ("images", "attention")

    def __init__(self, task: PackableTask) -> None:
        self._task, self._budget = task, task.budget()

    def costs_of(self, value: Any) -> list[Any]:
        examples = [piece.example for piece in pieces_of(self._task, value)]
        return [
            each._replace(plan=None) if isinstance(each, Planned) else amounts_of(self._task, each) for each in examples
        ]

    def total(self, row: Item) -> tuple[int, int]:
        return row_costs([*map(self.cost, row.value)])

    def cost(self, example: Any) -> tuple[int, ...]:
        return example.cost if isinstance(example, Planned) else example

    def block_budget(self, rows: int) -> tuple[int, int]:
        return self._task.block_budget(rows)

    def prepare(self, sample: Sample) -> Any:
        raise NotImplementedError

    def collate_packed(self, rows: list[list[Any]]) -> Any:
        raise NotImplementedError


class _BucketedCost(NamedTuple):
    bucket: tuple[Hashable, int]
    batch_cost: int


class _BucketCosts(BucketedTask):
    """Puts costs in buckets as a task puts its examples."""

    names = ("pixels",)

    def __init__(self, task: BucketedTask) -> None:
        self._task = task

    def costs_of(self, value: Any) -> list[_BucketedCost]:
        return [_BucketedCost(self._task.bucket(value), self._task.batch_cost(value))]

    def total(self, batch: list[Item]) -> tuple[int]:
        return (batch[0].value.batch_cost,)

    def bucket(self, unfinished: _BucketedCost) -> tuple[Hashable, int]:
        return unfinished.bucket

    def batch_cost(self, unfinished: _BucketedCost) -> int:
        return unfinished.batch_cost

    def finish(self, unfinished: _BucketedCost) -> _BucketedCost:
        return unfinished

    def prepare(self, sample: Sample) -> Any:
        raise NotImplementedError
