"""`Loader`, whose keywords are also the keys of a config."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from flamingo_data import checks
from flamingo_data.config.files import Config, read_config
from flamingo_data.config.processors import make_image_processor, make_tokenizer
from flamingo_data.config.sources import make_sources
from flamingo_data.errors import ConfigError
from flamingo_data.limits import Limits
from flamingo_data.runtime.controls import Controls
from flamingo_data.runtime.engine import Engine
from flamingo_data.runtime.ranks import find_rank
from flamingo_data.state.folder import StateDir
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.spec import WINDOW_BYTES, WINDOW_SAMPLES, LoaderSpec, SourceSpec
from flamingo_data.task import BucketedTask, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.tokens import TokenTask


class Loader(Controls):
    """Iterating gives one epoch of batches. docs/configs.md describes every keyword."""

    def __init__(
        self,
        *,
        sources: Any,
        task: Any = None,
        batch_size: int | None = None,
        batches_per_epoch: int | None = None,
        seed: int = 0,
        workers: int = 4,
        tokenizer: Any = None,
        image_processor: Any = None,
        evaluate: bool = False,
        packing: bool | Mapping[str, Any] = False,
        uint8_images: bool = False,
        fast_decode: bool = False,
        resampled: bool = False,
        epoch_mode: str = "continue",
        lanes: int | None = None,
        window_samples: int = WINDOW_SAMPLES,
        window_bytes: int = WINDOW_BYTES,
        state_dir: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        limits: Mapping[str, float] | None = None,
        on_shard_error: str = "skip",
        on_task_error: str = "raise",
        start_method: str | None = None,
        pin_memory: bool = True,
    ) -> None:
        rank, world_size = find_rank(rank, world_size)
        bounds, packs = Limits.of(limits), _Packing.of(packing)
        #: The tokenizer that was given, or the one that the config names.
        self.tokenizer = make_tokenizer(tokenizer)
        self._context = TaskContext(
            self.tokenizer,
            make_image_processor(image_processor),
            checks.flag("uint8_images", uint8_images),
            checks.flag("fast_decode", fast_decode),
            split_documents=bool(packs and packs.split_documents),
        )
        mixed = make_sources(sources, task, self._context, bounds, storage_options)
        collator = _collator(mixed, packs)
        batch_size = _batch_size(batch_size, collator)
        if checks.flag("evaluate", evaluate):
            batches_per_epoch = None
        elif batches_per_epoch is None:
            batches_per_epoch = _batches_in_a_pass(mixed, collator, packs, batch_size * world_size, bounds)
        else:
            batches_per_epoch = checks.whole_number("batches_per_epoch", batches_per_epoch)
        spec = LoaderSpec(
            mixed,
            collator,
            epoch_length=batches_per_epoch,
            seed=seed,
            workers=workers,
            resampled=resampled,
            epoch_mode=epoch_mode,
            window_samples=window_samples,
            window_bytes=window_bytes,
            block_rows=packs.block_rows if packs else None,
            limits=bounds,
            on_shard_error=on_shard_error,
            on_task_error=on_task_error,
        )
        self._engine = Engine(
            spec,
            batch_size=batch_size,
            rank=rank,
            world_size=world_size,
            lanes=lanes,
            state_dir=StateDir(state_dir, "loader") if state_dir and not evaluate else None,
            start_method=start_method,
            pin_memory=pin_memory,
        )

    @classmethod
    def from_config(cls, config: Config, tokenizer: Any = None, image_processor: Any = None, **changes: Any) -> Loader:
        """From a YAML file or a mapping. Arguments take the place of the config's keys."""
        given = {"tokenizer": tokenizer, "image_processor": image_processor}
        keys = {**read_config(config), **{name: value for name, value in given.items() if value is not None}, **changes}
        return checks.call_with_options("the config" if isinstance(config, Mapping) else str(config), cls, keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._engine)

    def __len__(self) -> int:
        """Batches per epoch on each rank."""
        length = self._engine.spec.epoch_length
        if length is None:
            raise TypeError("An evaluation pass has no length: it ends with its data.")
        return length

    def __bool__(self) -> bool:
        return True

    def normalize(self, images: torch.Tensor, num_images: torch.Tensor | None = None) -> torch.Tensor:
        """What `uint8_images` left undone, on the images' device. Given `num_images`, empty slots become zero."""
        if not self._context.uint8_images or images.dtype != torch.uint8:
            raise ConfigError("normalize() takes the uint8 images of a loader with uint8_images set.")
        if normalization := getattr(self._engine.spec.collator, "normalization", None):
            return normalization(images)
        assert self._context.transform.recipe
        result = self._context.transform.recipe.normalization(images)
        if num_images is not None:
            empty = torch.arange(images.shape[1], device=images.device) >= num_images.to(images.device)[:, None]
            result.masked_fill_(empty.view(*empty.shape, *[1] * (images.ndim - 2)), 0)
        return result


@dataclass
class _Packing:
    max_tokens: int | None = None
    max_images: int | None = None
    split_documents: bool = False
    block_rows: int = 64

    def __post_init__(self) -> None:
        checks.flag("packing.split_documents", self.split_documents)
        self.block_rows = checks.whole_number("packing.block_rows", self.block_rows)

    @classmethod
    def of(cls, setting: Any) -> _Packing | None:
        if setting is None or isinstance(setting, bool):
            return cls() if setting else None
        return checks.call_with_options("packing", cls, setting)


def _collator(sources: Sequence[SourceSpec], packing: _Packing | None) -> Task:
    first, *others = [source.task for source in sources]
    if any(isinstance(other, BucketedTask) != isinstance(first, BucketedTask) for other in others):
        raise ConfigError("Sources with buckets cannot be mixed with sources without. Give all of them buckets.")
    task = first.mixed_with(others) if others else first
    if not packing:
        return task
    if not isinstance(task, TokenTask):
        raise ConfigError(f"packing needs a task of text with images, which {type(task).__name__} is not.")
    return task.with_rows_of(packing.max_tokens, packing.max_images)


def _batch_size(batch_size: int | None, task: Task) -> int:
    if batch_size is None and not isinstance(task, BucketedTask):
        raise ConfigError("The key 'batch_size' is missing. It is the number of rows in each rank's batch.")
    return checks.whole_number("batch_size", 1 if batch_size is None else batch_size)


def _batches_in_a_pass(
    sources: Sequence[SourceSpec], task: Task, packing: _Packing | None, global_batch: int, limits: Limits
) -> int:
    if packing or isinstance(task, BucketedTask):
        raise ConfigError("Set batches_per_epoch: with packing or buckets it does not follow from the data's size.")
    samples = 0
    for source in sources:
        count = source.shards.count_samples(ReadContext(limits))
        if not count:
            raise ConfigError(
                f"Set batches_per_epoch, or record the size of {source.name} with "
                "'flamingo-data validate SHARDS --write-sizes'."
            )
        samples += count
    return -(-samples // global_batch)
