"""Chooses how a loader's examples become batches: as plain rows, packed, or in buckets."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.config.loader import LoaderConfig, PackingConfig
from flamingo_data.errors import ConfigError
from flamingo_data.formats.processor.packing.layouts import row_layout
from flamingo_data.runtime.ranks import has_process_group
from flamingo_data.stream.balance import Balancer
from flamingo_data.stream.bucket import Bucketer
from flamingo_data.stream.finish import Finisher
from flamingo_data.stream.gather import BatchesInTurn
from flamingo_data.stream.pack import Packer
from flamingo_data.stream.spec import Batching, StageFactory
from flamingo_data.task import BucketedTask, PackableTask, Task
from flamingo_data.tasks.document import DocumentTask

_EXAMPLES_PER_PACKED_ROW = 1.5  # Roughly, for documents. It only sizes the look-ahead.
_EXAMPLES_AHEAD_PER_WORKER = 8  # Balanced lanes take examples one after another, so each must keep all workers busy.


def choose_batching(
    config: LoaderConfig, tasks: Sequence[Task], processor: Any, world_size: int
) -> tuple[Task, Batching, int | None]:
    """The task that collates, the stages that follow the mixer, and the rows of a batch unless those choose them."""
    first, *others = tasks
    if any(isinstance(other, BucketedTask) != isinstance(first, BucketedTask) for other in others):
        raise ConfigError("Sources with buckets cannot be mixed with sources without. Give all of them buckets.")
    task, packing = first.mixed_with(others) if others else first, config.packs
    if isinstance(task, BucketedTask) and not packing:
        return task, Batching(task.collate, grouping_stages(config, task), BatchesInTurn), None
    if kinds := _stand_in_kinds(config, world_size):
        task = task.with_stand_ins(tasks, kinds)
    if packing:
        task = task.with_rows_of(packing.max_tokens, packing.max_images)
        batching = _packed_batching(config, packing, task, processor)
    else:
        batching = Batching(task.collate, lacking=task.lacking)
    if config.batch_size is None:
        raise ConfigError("The key 'batch_size' is missing. It is the number of rows in each rank's batch.")
    return task, batching, config.batch_size


def grouping_stages(config: LoaderConfig, task: Task) -> list[StageFactory]:
    """The stages that pack the examples of `task` or, without packing, put them in buckets."""
    if not (packing := config.packs):
        return [partial(Bucketer, balances=config.balance and not config.evaluate)]
    assert isinstance(task, PackableTask)
    if not config.balance:
        return [partial(Packer, task=task, block_rows=packing.block_rows)]
    return [partial(Balancer, task=task, block_rows=packing.block_rows), partial(Finisher, task=task)]


def _packed_batching(config: LoaderConfig, packing: PackingConfig, task: PackableTask, processor: Any) -> Batching:
    block = _EXAMPLES_PER_PACKED_ROW * packing.block_rows
    return Batching(
        task.collate_packed,
        grouping_stages(config, task),
        prefetch_size=_EXAMPLES_AHEAD_PER_WORKER * config.workers if config.balance else block,
        plans=config.balance,
        packs=True,
        joins_rows=_row_layout(packing, task, processor) == "one_row",
        lacking=partial(_lacking_in_rows, task),
    )


def _row_layout(packing: PackingConfig, collator: Task, processor: Any) -> str:
    if processor is not None and isinstance(collator, DocumentTask):
        return row_layout(processor, packing.layout)
    if packing.layout:
        raise ConfigError("packing.layout is for the batches of a processor. Leave it out.")
    return "rows"


def _stand_in_kinds(config: LoaderConfig, world_size: int) -> Sequence[str]:
    """No rank knows what the others' batches hold. DDP wants a gradient for the tower even if it has one rank."""
    if config.stand_ins is not None:
        return config.stand_ins
    in_step = (world_size > 1 or has_process_group()) and (config.equal_steps or not config.evaluate)
    return (IMAGE, VIDEO) if in_step else ()


def _lacking_in_rows(task: Task, rows: list[list[Any]]) -> Sequence[str]:
    return task.lacking([example for row in rows for example in row])
