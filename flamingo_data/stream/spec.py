"""What a loader was asked for, in a form that can be sent to its child processes, and what its stages get of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from flamingo_data.common.limits import Limits
from flamingo_data.curation import Curation
from flamingo_data.order.layout import Layout
from flamingo_data.order.mixing import Weight
from flamingo_data.order.passes import Order
from flamingo_data.sources.source import Source
from flamingo_data.state.positions import LanePosition, SampleAddress
from flamingo_data.stream.gather import Gatherer, RowsInTurn
from flamingo_data.stream.stage import Fetched, Item, Provenance, Stage, Workers
from flamingo_data.stream.watchdog import Watchdog
from flamingo_data.task import Task


@dataclass(frozen=True)
class SourceSpec:
    name: str
    shards: Source
    task: Task
    weight: Weight = 1.0
    curation: Curation = field(default_factory=Curation)
    #: Its passes in an epoch of whole passes.
    repeat: float = 1


@dataclass(frozen=True)
class Batching:
    """How a lane's mixed examples become batches."""

    #: Makes a batch from the values of its rows.
    collate: Callable[[list[Any]], Any]
    stages: Sequence[StageFactory] = ()
    gatherer: type[Gatherer] = RowsInTurn
    #: About how many examples the stages take from a lane at a time.
    prefetch_size: float = 0
    #: Whether the stages take `Planned` examples.
    plans: bool = False
    #: Whether a row's value is a list of examples.
    packs: bool = False
    #: Whether a batch's packed rows are joined into one.
    joins_rows: bool = False
    #: The kinds of media for which `collate` gives those values a stand-in.
    lacking: Callable[[list[Any]], Sequence[str]] | None = None


@dataclass(frozen=True)
class LoaderSpec:
    sources: Sequence[SourceSpec]
    #: The task that makes the batches.
    collator: Task
    batching: Batching
    mixer: MixerFactory
    training: bool
    #: None if an epoch is one pass, which ends with its data.
    epoch_length: int | None
    #: Whether an epoch starts where the last one ended.
    continues: bool
    seed: int
    workers: int
    processes: int
    limits: Limits
    on_shard_error: str
    on_task_error: str
    #: The largest part of the examples that each source ever gives.
    shares: Sequence[float]
    #: Whether a pass's batches are filled up, for equal steps on all ranks.
    fills: bool = False
    loss_weighting: str = "token"
    #: Set while batches are skipped. Only the work that decides which samples they hold is done.
    is_dry_run: bool = False

    def label(self, origin: Provenance) -> str:
        return self.sources[origin.source].shards.label(origin.shard)

    def prefetch_jobs(self, source: int, layout: Layout) -> tuple[int, int]:
        """Return the samples in one job, and how many jobs each lane keeps submitted for this source.

        That is enough for the lane's part of the next batch if half is filtered, and to keep all workers busy.
        """
        share = self.shares[source]
        job_size = self.sources[source].task.samples_per_job
        busy = self.workers * job_size / len(layout.own_lanes)
        samples = math.ceil(2 * share * max(layout.rows_per_lane, self.batching.prefetch_size, busy))
        job_size = max(1, min(job_size, samples // 2))
        return job_size, -(-samples // job_size)


@dataclass
class Lane:
    """What a stage may use besides the stage before it."""

    spec: LoaderSpec
    layout: Layout
    orders: Sequence[Order]
    workers: Workers
    #: The position to resume from.
    saved: LanePosition
    #: Starts to prepare one sample again, out of turn.
    fetch: Callable[[SampleAddress], Callable[[], Fetched]]
    #: Announces addresses that will be fetched, so that neighbours are read together.
    expect: Callable[[Iterable[SampleAddress]], None]
    #: Gives the rank's watchdog for samples that turn out bad in the stage of this name, and for this source. A stage
    #: that watches all sources together takes the first one's.
    late_watchdog: Callable[[str, int], Watchdog]
    #: The step that examples taken now are mixed for. A stage that takes them early, or again, sets it.
    step: int


StageFactory = Callable[[Stage[Any], Lane], Stage[Any]]
#: From a lane's sources, and its number.
MixerFactory = Callable[[Sequence[Stage[Item]], Lane, int], Stage[Item]]
