"""The only place where a config becomes a loader's parts."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.config.loader import LoaderConfig, PackingConfig
from flamingo_data.config.processors import make_image_processor, make_processor, make_tokenizer
from flamingo_data.config.sources import Sources, StorageOptions, TaskConfig, TaskSetting, open_sources
from flamingo_data.errors import ConfigError
from flamingo_data.formats.processor.packing import row_layout
from flamingo_data.order.layout import Layout
from flamingo_data.order.mixing import peak_shares
from flamingo_data.runtime.exchange import DistributedExchange
from flamingo_data.runtime.ranks import find_rank, has_process_group
from flamingo_data.state.codec import Grouping
from flamingo_data.state.fingerprint import flat_fingerprint
from flamingo_data.state.planner import NamedSource, Planner
from flamingo_data.state.probing import ShardProber
from flamingo_data.state.run_state import RunState
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.balance import Balancer
from flamingo_data.stream.bucket import Bucketer
from flamingo_data.stream.finish import Finisher
from flamingo_data.stream.gather import BatchesInTurn
from flamingo_data.stream.mix import CreditMixer, FixedMixer, InTurn, PassMixer, its_tokens, one_sample
from flamingo_data.stream.pack import Packer
from flamingo_data.stream.spec import Batching, LoaderSpec, MixerFactory, SourceSpec, StageFactory
from flamingo_data.task import BucketedTask, PackableTask, Task
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.document import DocumentTask

logger = logging.getLogger("flamingo_data")

# Up to here one GIL keeps up with the built-in tasks, and one process takes the least memory.
_MOST_WORKERS_IN_ONE_PROCESS = 4
_EXAMPLES_PER_PACKED_ROW = 1.5  # Roughly, for documents. It only sizes the look-ahead.
_EXAMPLES_AHEAD_PER_WORKER = 8  # Balanced lanes take examples one after another, so each must keep all workers busy.


class Assembly(NamedTuple):
    #: With the `epoch_mode` that is in force.
    config: LoaderConfig
    spec: LoaderSpec
    context: TaskContext
    run_state: RunState


class _UnknownLengthError(ConfigError):
    """Neither the config nor the data says how long an epoch is."""


def assemble(config: LoaderConfig) -> Assembly:
    rank, world_size = find_rank(config.rank, config.world_size, config.group)
    packing = config.packs
    context = TaskContext(
        make_tokenizer(config.tokenizer),
        make_image_processor(config.image_processor),
        config.uint8_images,
        config.fast_decode,
        split_documents=bool(packing and packing.split_documents),
        processor=make_processor(config.processor),
        row_patches=packing.max_patches if packing else None,
        row_tokens=packing.max_tokens if packing else None,
    )
    sources = make_sources(config.sources, config.task, context, config.limits, config.storage)
    collator, batching, batch_size = _batching(config, [source.task for source in sources], world_size)
    if packing and _row_layout(packing, collator, context.processor) == "one_row":
        batching = replace(batching, joins_rows=True)
    config, epoch_length = _epochs(config, sources, batch_size, world_size)
    shares = peak_shares([source.weight for source in sources])
    spec = LoaderSpec(
        sources,
        collator,
        batching,
        _mixer(config, sources),
        training=not config.evaluate,
        epoch_length=epoch_length,
        continues=config.kind_of_epoch == "continue",
        seed=config.seed,
        workers=config.workers,
        processes=config.processes or _default_processes(config.workers, sources),
        limits=config.limits,
        on_shard_error=config.on_shard_error,
        on_task_error=config.on_task_error,
        shares=[1] * len(sources) if config.evaluate else shares,
        fills=config.is_one_pass or config.equal_steps,
        loss_weighting=_loss_weighting(config, collator),
    )
    exchange = DistributedExchange(config.group, world_size, config.limits, config.is_one_pass)
    planner = Planner(
        [
            NamedSource(source.name, source.shards, share / sum(shares), _repeat(config, source))
            for source, share in zip(sources, shares)
        ],
        config.window_samples,
        config.window_bytes,
        config.resampled,
        evaluates=config.evaluate,
        counts=config.is_one_pass,
        prober=ShardProber(config.limits, exchange, raises=config.on_shard_error == "raise"),
    )
    run_state = RunState(
        _fingerprint(config, spec),
        planner,
        Layout.chosen(world_size if config.evaluate else config.lanes, rank, world_size, batch_size),
        spec.epoch_length,
        lanes_are_chosen=config.lanes is not None,
        shuffle="shards" if config.evaluate else config.shuffle,
        continues_changed_runs=config.on_change == "continue",
        grouping=Grouping(context.split_documents, config.balance if batching.stages else None),
    )
    return Assembly(config, spec, context, run_state)


def make_sources(
    configs: Sources, task: TaskSetting, context: TaskContext, limits: Limits, storage_options: StorageOptions
) -> list[SourceSpec]:
    """`task` serves the sources that have none of their own."""
    shared_task, sources = _task(task, context, "task"), []
    for where, config, shards in open_sources(configs, limits, storage_options, task):
        own_task = shared_task if config.task is None else _task(config.task, context, f"{where}.task")
        if own_task is None:
            raise ConfigError(f"{where} has no task. Set one for all sources, such as 'task: caption', or give it one.")
        options = storage_options if config.storage_options is None else config.storage_options
        curation = config.curation(shards, limits, options, where)
        sources.append(SourceSpec(config.name or where, shards, own_task, config.weight, curation, config.repeat))
    return sources


def _task(setting: TaskSetting, context: TaskContext, where: str) -> Task | None:
    if isinstance(setting, TaskConfig):
        setting = setting.given()
    return None if setting is None else make_task(setting, context, where)


def _batching(config: LoaderConfig, tasks: Sequence[Task], world_size: int) -> tuple[Task, Batching, int | None]:
    """The task that collates, the stages that follow the mixer, and the rows of a batch unless those choose them."""
    first, *others = tasks
    if any(isinstance(other, BucketedTask) != isinstance(first, BucketedTask) for other in others):
        raise ConfigError("Sources with buckets cannot be mixed with sources without. Give all of them buckets.")
    task, packing = first.mixed_with(others) if others else first, config.packs
    if isinstance(task, BucketedTask) and not packing:
        return task, Batching(task.collate, grouping_stages(config, task), BatchesInTurn), None
    if kinds := _stand_in_kinds(config, world_size):
        task = task.with_stand_ins(tasks, kinds)
    batching = Batching(task.collate, lacking=task.lacking)
    if packing:
        task = task.with_rows_of(packing.max_tokens, packing.max_images)
        block = _EXAMPLES_PER_PACKED_ROW * packing.block_rows
        ahead = _EXAMPLES_AHEAD_PER_WORKER * config.workers if config.balance else block
        stages, lacking = grouping_stages(config, task), partial(_lacking_in_rows, task)
        batching = Batching(
            task.collate_packed, stages, prefetch_size=ahead, plans=config.balance, packs=True, lacking=lacking
        )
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


def _loss_weighting(config: LoaderConfig, collator: Task) -> str:
    if config.loss_weighting != "token" and not collator.has_weighted_labels:
        raise ConfigError(
            f"loss_weighting needs a task on text with labels, which {type(collator).__name__} is not. Remove the key."
        )
    return config.loss_weighting


def _mixer(config: LoaderConfig, sources: Sequence[SourceSpec]) -> MixerFactory:
    weights = [source.weight for source in sources]
    if config.evaluate or len(sources) == 1:
        return InTurn
    if config.is_one_pass:
        return PassMixer
    if config.mix_by == "tokens":
        if other := next((source for source in sources if not isinstance(source.task, PackableTask)), None):
            raise ConfigError(
                f"mix_by: tokens needs tasks that count their tokens, which that of {other.name} does not. "
                "Mix by samples, or derive your task from flamingo_data.PackableTask."
            )
        return partial(CreditMixer, cost=its_tokens)
    if any(isinstance(weight, Mapping) for weight in weights):
        return partial(CreditMixer, cost=one_sample)
    return partial(FixedMixer, weights=cast(list[float], weights))


def _repeat(config: LoaderConfig, source: SourceSpec) -> float:
    return 1 if config.evaluate else source.repeat


def _default_processes(workers: int, sources: Sequence[SourceSpec]) -> int:
    # An unfused, random image processor runs on one thread of a process at a time.
    takes_turns = any(getattr(getattr(each.task, "transform", None), "takes_turns", False) for each in sources)
    return max(1, workers) if takes_turns or workers > _MOST_WORKERS_IN_ONE_PROCESS else 1


def _fingerprint(config: LoaderConfig, spec: LoaderSpec) -> dict[str, Any]:
    packer, packing = cast(PackableTask, spec.collator), config.packs
    settings = {
        "seed": config.seed,
        "resampled": config.resampled,
        "epoch_mode": config.kind_of_epoch,
        "window_samples": config.window_samples,
        "window_bytes": config.window_bytes,
        "packing": packing and [packing.block_rows, *packer.packing_options()],
        "weights": [source.weight for source in spec.sources] if len(spec.sources) > 1 else None,
        **({"mix_by": config.mix_by} if config.mix_by != "samples" else {}),
    }
    sources = [
        {"shards": source.shards.fingerprint()}
        | ({"repeat": source.repeat} if _repeat(config, source) != 1 else {})
        | source.curation.fingerprint()
        | {f"task.{name}": value for name, value in source.task.options().items()}
        for source in spec.sources
    ]
    return flat_fingerprint(settings, sources)


def _epochs(
    config: LoaderConfig, sources: Sequence[SourceSpec], batch_size: int | None, world_size: int
) -> tuple[LoaderConfig, int | None]:
    """The config in force, and the batches in an epoch unless it ends with the data."""
    if config.evaluate or config.is_one_pass:
        return config, None
    try:
        return config, _epoch_length(config, sources, batch_size, world_size)
    except _UnknownLengthError as error:
        # Stored configs say `continue` and give no length: release 0.1 made whole passes for them.
        if config.processor is None or config.epoch_mode != "continue" or config.keys_against_a_pass():
            raise
        logger.warning("Epochs are whole passes, since epoch_mode: continue needs their length. %s", error)
        return config.changed(epoch_mode="pass"), None


def _epoch_length(config: LoaderConfig, sources: Sequence[SourceSpec], batch_size: int | None, world_size: int) -> int:
    """As given, or else the batches in one pass."""
    if config.batches_per_epoch:
        return config.batches_per_epoch
    if config.packs or not batch_size:
        raise _UnknownLengthError(
            "Set batches_per_epoch: with packing or buckets it does not follow from the data's size."
        )
    samples = 0
    for source in sources:
        if not (count := source.shards.count_samples(ReadContext(config.limits))):
            raise _UnknownLengthError(
                f"Set batches_per_epoch, or record the size of {source.name} with "
                "'flamingo-data validate SHARDS --write-sizes'."
            )
        samples += count
    return -(-samples // (batch_size * world_size))
