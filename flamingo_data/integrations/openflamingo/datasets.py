"""`get_data` and the objects that it returns."""

from __future__ import annotations

import multiprocessing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Callable

import webdataset

from flamingo_data.common import checks
from flamingo_data.common.checks import NonNegative
from flamingo_data.common.limits import Limits
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.sources import TarSourceConfig
from flamingo_data.errors import ConfigError
from flamingo_data.integrations.openflamingo.arguments import Arguments, LaionArguments, Mmc4Arguments
from flamingo_data.integrations.openflamingo.batches import LaionBatches, Mmc4Batches, OpenFlamingoTask
from flamingo_data.integrations.openflamingo.counts import count_batches
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.runtime.ranks import find_rank
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.patterns import ShardSpec
from flamingo_data.stores.streams import ReadContext
from flamingo_data.tasks.context import TaskContext


class SharedEpoch:
    """An epoch number that child processes can read."""

    def __init__(self, epoch: int = 0) -> None:
        self._value = multiprocessing.RawValue("q", epoch)

    def get_value(self) -> int:
        return self._value.value

    def set_value(self, epoch: int) -> None:
        self._value.value = epoch


class _LoaderEpoch(SharedEpoch):
    """The epoch of one of our loaders, which keeps its worker in step by itself."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def get_value(self) -> int:
        return self._loader.epoch

    def set_value(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class FlamingoLoader(webdataset.WebLoader):
    """A `WebLoader` whose first stage is a `Loader` in place of a `DataLoader`."""

    def __init__(self, loader: Loader, num_samples: int) -> None:
        webdataset.DataPipeline.__init__(self, loader.__iter__)
        self._loader, self.num_batches, self.num_samples = loader, len(loader), num_samples

    epoch, batches_done, set_epoch, state_dict, load_state_dict, stats, close = (
        property(attrgetter(f"_loader.{name}"))
        for name in ("epoch", "batches_done", "set_epoch", "state_dict", "load_state_dict", "stats", "close")
    )
    step, skip, trace, progress = (
        property(attrgetter(f"_loader.{name}")) for name in ("step", "skip", "trace", "progress")
    )

    def __len__(self) -> int:
        return self.num_batches

    def __enter__(self) -> FlamingoLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self._loader.close()


@dataclass
class DataInfo:
    """What `get_data` returns: OpenFlamingo's three fields, and the loader's methods for resuming and statistics."""

    dataloader: Any
    sampler: Any = None
    shared_epoch: SharedEpoch | None = None

    def set_epoch(self, epoch: int) -> None:
        if self.shared_epoch is not None:
            self.shared_epoch.set_value(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    @property
    def batches_done(self) -> int:
        return self.dataloader.batches_done

    def state_dict(self) -> dict[str, Any]:
        return self.dataloader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        self.dataloader.load_state_dict(state)

    def stats(self) -> dict[str, Any]:
        return self.dataloader.stats()

    def close(self) -> None:
        self.dataloader.close()


def get_data(args: Any, image_processor: Any, tokenizer: Any, dataset_type: str, epoch: int = 0) -> DataInfo:
    """The loader for `dataset_type`, which is "image_text" or "mmc4", as OpenFlamingo's `args` describe it."""
    return get_dataset_fn(dataset_type)(args, image_processor, tokenizer, epoch)


def get_dataset_fn(dataset_type: str) -> Callable[..., DataInfo]:
    functions = {"image_text": get_laion_dataset, "mmc4": get_mmc4_dataset}
    return functions[checks.choice("dataset_type", dataset_type, functions)]


def get_laion_dataset(args: Any, image_processor: Any, tokenizer: Any, epoch: int = 0, floor: bool = False) -> DataInfo:
    given = LaionArguments.of(args)
    task = LaionBatches(
        _context(given, image_processor, tokenizer),
        max_tokens=given.laion_max_tokens,
        flip_probability=given.data_flip_probability,
    )
    return _data_info(given, "laion", "image_text", task, epoch, floor)


def get_mmc4_dataset(args: Any, image_processor: Any, tokenizer: Any, epoch: int = 0, floor: bool = False) -> DataInfo:
    given = Mmc4Arguments.of(args)
    task = Mmc4Batches(
        _context(given, image_processor, tokenizer),
        sim_threshold=given.mmc4_textsim_threshold,
        min_num_images=given.mmc4_min_num_images,
        max_num_images=given.mmc4_max_num_images,
        max_tokens=given.mmc4_max_tokens,
        flip_probability=given.data_flip_probability,
    )
    return _data_info(given, "mmc4", "mmc4", task, epoch, floor)


def get_dataset_size(shards: ShardSpec) -> tuple[int | None, int]:
    """The number of samples, if it is recorded beside the shards, and the number of shards."""
    shard_set = open_shards(shards, Limits())
    return shard_set.count_samples(ReadContext()), len(shard_set)


def _context(given: Arguments, image_processor: Any, tokenizer: Any) -> TaskContext:
    return TaskContext(tokenizer, image_processor, fast_decode=given.data_fast_decode)


def _data_info(
    given: Arguments, name: str, dataset_type: str, task: OpenFlamingoTask, epoch: int, floor: bool
) -> DataInfo:
    source = TarSourceConfig(name=f"{name}_shards", shards=getattr(given, f"{name}_shards"), task=task)
    batch_size = getattr(given, f"batch_size_{name}")
    config = LoaderConfig.of({**given.loader_keys(), "sources": source, "batch_size": batch_size})
    _, world_size = find_rank(config.rank, config.world_size)

    flag = f"train_num_samples_{name}"
    if not (samples := getattr(given, flag)):
        samples = source.open(config.limits, config.storage).count_samples(ReadContext(config.limits))
    if samples is None:
        raise ConfigError(
            f"The size of {name}_shards is not recorded beside them. Pass --{flag}, the samples in an epoch, "
            "or record the size with 'flamingo-data validate SHARDS --write-sizes'."
        )
    num_batches = count_batches(samples, batch_size, world_size, config.workers, floor)
    if not num_batches:
        raise ConfigError(
            f"An epoch would have no batches: {samples} samples do not give a batch of {batch_size} to each of "
            f"{max(1, config.workers)} workers on {world_size} ranks. Raise --{flag}, or lower the batch size or the "
            "workers."
        )
    epoch = checks.validate(NonNegative, epoch, "epoch")
    loader = LoaderControl.build(config.changed(batches_per_epoch=num_batches), epoch=epoch, state_name=dataset_type)
    return DataInfo(FlamingoLoader(loader, num_batches * batch_size * world_size), shared_epoch=_LoaderEpoch(loader))
