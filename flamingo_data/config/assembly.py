"""Makes a loader's parts from its config."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from flamingo_data.common.limits import Limits
from flamingo_data.config.batching import choose_batching
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.processors import make_image_processor, make_processor, make_tokenizer
from flamingo_data.config.sources import Sources, StorageOptions, TaskConfig, TaskSetting, open_sources
from flamingo_data.errors import ConfigError
from flamingo_data.order.layout import Layout
from flamingo_data.order.mixing import peak_shares
from flamingo_data.runtime.exchange import DistributedExchange
from flamingo_data.runtime.ranks import find_rank
from flamingo_data.state.codec import Grouping
from flamingo_data.state.fingerprint import flat_fingerprint
from flamingo_data.state.planner import NamedSource, Planner
from flamingo_data.state.probing import ShardProber
from flamingo_data.state.run_state import RunState
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.mix import CreditMixer, FixedMixer, InTurn, PassMixer, its_tokens, one_sample
from flamingo_data.stream.spec import LoaderSpec, MixerFactory, SourceSpec
from flamingo_data.task import PackableTask, Task
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext

logger = logging.getLogger("flamingo_data")

# Up to here one GIL keeps up with the built-in tasks, and one process takes the least memory.
_MOST_WORKERS_IN_ONE_PROCESS = 4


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
    tasks = [source.task for source in sources]
    collator, batching, batch_size = choose_batching(config, tasks, context.processor, world_size)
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
