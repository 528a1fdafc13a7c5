"""The only place where a config becomes a loader's parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from flamingo_data import checks
from flamingo_data.config.loader import LoaderConfig, PackingConfig
from flamingo_data.config.processors import make_image_processor, make_tokenizer
from flamingo_data.config.sources import Sources, StorageOptions, TaskConfig, TaskSetting, open_sources
from flamingo_data.errors import ConfigError
from flamingo_data.limits import Limits
from flamingo_data.runtime.ranks import find_rank
from flamingo_data.state.folder import StateDir
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.spec import LoaderSpec, SourceSpec
from flamingo_data.task import BucketedTask, Task
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext


class Assembly(NamedTuple):
    spec: LoaderSpec
    context: TaskContext
    engine_options: dict[str, Any]


def assemble(config: LoaderConfig, state_name: str) -> Assembly:
    """`state_name` begins the names of the loader's files in the state folder."""
    rank, world_size = find_rank(config.rank, config.world_size)
    packing = config.packs
    context = TaskContext(
        make_tokenizer(config.tokenizer),
        make_image_processor(config.image_processor),
        config.uint8_images,
        config.fast_decode,
        split_documents=bool(packing and packing.split_documents),
    )
    sources = make_sources(config.sources, config.task, context, config.limits, config.storage_options)
    collator = _collator(sources, packing)
    if config.batch_size is None and not isinstance(collator, BucketedTask):
        raise ConfigError("The key 'batch_size' is missing. It is the number of rows in each rank's batch.")
    spec = LoaderSpec(
        sources,
        collator,
        epoch_length=None if config.evaluate else _epoch_length(config, sources, collator, world_size),
        seed=config.seed,
        workers=config.workers,
        resampled=config.resampled,
        epoch_mode=config.epoch_mode,
        window_samples=config.window_samples,
        window_bytes=config.window_bytes,
        block_rows=packing.block_rows if packing else None,
        limits=config.limits,
        on_shard_error=config.on_shard_error,
        on_task_error=config.on_task_error,
    )
    engine_options = {
        "batch_size": config.batch_size or 1,
        "rank": rank,
        "world_size": world_size,
        "lanes": config.lanes,
        "state_dir": StateDir(config.state_dir, state_name) if config.state_dir and not config.evaluate else None,
        "start_method": config.start_method,
        "pin_memory": config.pin_memory,
    }
    return Assembly(spec, context, engine_options)


def make_sources(
    configs: Sources, task: TaskSetting, context: TaskContext, limits: Limits, storage_options: StorageOptions
) -> list[SourceSpec]:
    """`task` serves the sources that have none of their own."""
    shared_task, sources = _task(task, context, "task"), []
    for where, config, shards in open_sources(configs, limits, storage_options):
        own_task = shared_task if config.task is None else _task(config.task, context, f"{where}.task")
        if own_task is None:
            raise ConfigError(f"{where} has no task. Set one for all sources, such as 'task: caption', or give it one.")
        members = {wanted: checks.as_list(names) for wanted, names in config.members.items()}
        sources.append(SourceSpec(config.name or where, shards, own_task, config.weight, members))
    return sources


def _task(setting: TaskSetting, context: TaskContext, where: str) -> Task | None:
    if isinstance(setting, TaskConfig):
        setting = {key: value for key, value in setting if key in setting.model_fields_set}
    return None if setting is None else make_task(setting, context, where)


def _collator(sources: Sequence[SourceSpec], packing: PackingConfig | None) -> Task:
    first, *others = [source.task for source in sources]
    if any(isinstance(other, BucketedTask) != isinstance(first, BucketedTask) for other in others):
        raise ConfigError("Sources with buckets cannot be mixed with sources without. Give all of them buckets.")
    task = first.mixed_with(others) if others else first
    return task.with_rows_of(packing.max_tokens, packing.max_images) if packing else task


def _epoch_length(config: LoaderConfig, sources: Sequence[SourceSpec], collator: Task, world_size: int) -> int:
    """As given, or else the batches in one pass."""
    if config.batches_per_epoch:
        return config.batches_per_epoch
    if config.packs or isinstance(collator, BucketedTask) or not config.batch_size:
        raise ConfigError("Set batches_per_epoch: with packing or buckets it does not follow from the data's size.")
    samples = 0
    for source in sources:
        if not (count := source.shards.count_samples(ReadContext(config.limits))):
            raise ConfigError(
                f"Set batches_per_epoch, or record the size of {source.name} with "
                "'flamingo-data validate SHARDS --write-sizes'."
            )
        samples += count
    return -(-samples // (config.batch_size * world_size))
