"""`get_data` for open_clip's training script, in place of `open_clip_train.data.get_data`."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from open_clip_train import data as their_data
from open_clip_train import train as their_train

from flamingo_data.common.limits import Limits
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.sources import TarSourceConfig
from flamingo_data.errors import ConfigError
from flamingo_data.integrations._shared import all_states, metrics, read_states, write_states
from flamingo_data.integrations.openflamingo.counts import count_batches
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.stats import logger

__all__ = ["get_data"]

# Earlier versions have no `model_traits`, and their batches are pairs.
_HAS_TRAITS = "model_traits" in inspect.signature(their_data.get_data).parameters
_UNSUPPORTED = ("use_naflex", "variable_text", "text_attention_mask", "length_bucketing")
_THEIR_IMAGE_KEY = "jpg;png;jpeg;webp"


def get_data(
    args: Any,
    preprocess_fns: tuple[Any, Any],
    model_traits: Any = None,
    epoch: int = 0,
    tokenizer: Any = None,
    naflex_data_config: Any = None,
) -> dict[str, Any]:
    """WebDataset shards are read by a `Loader`. CSV files, ImageNet and the rest are left to open_clip."""
    if isinstance(model_traits, int):  # The third argument of earlier versions.
        model_traits, epoch, tokenizer = None, model_traits, epoch if tokenizer is None else tokenizer
    ours = [split for split in ("train", "val") if _is_webdataset(args, getattr(args, f"{split}_data", None))]
    asked = [name for name in _UNSUPPORTED if getattr(args, name, None) or getattr(model_traits, name, None)]
    if ours and (asked or naflex_data_config):
        raise ConfigError(
            f"flamingo_data makes images and texts of one size from KEY.jpg and KEY.txt, so it cannot honour "
            f"{asked[0] if asked else 'NaFlex'}. Turn that off, or use open_clip's own get_data."
        )
    rest = copy.copy(args)
    for split in ours:
        setattr(rest, f"{split}_data", None)
    newer = {"model_traits": model_traits, "naflex_data_config": naflex_data_config} if _HAS_TRAITS else {}
    data = their_data.get_data(rest, preprocess_fns, epoch=epoch, tokenizer=tokenizer, **newer)
    if "train" in ours:
        data["train"] = OpenClipDataInfo(_training(args, preprocess_fns[0], tokenizer, epoch))
    if "val" in ours:
        data["val"] = OpenClipDataInfo(_validation(args, preprocess_fns[1], tokenizer))
    return data


class OpenClipDataLoader:
    """What open_clip iterates as its `dataloader`: a loader's batches in the form that its loop expects."""

    def __init__(self, loader: Loader, num_batches: int, num_samples: int) -> None:
        self.loader, self.num_batches, self.num_samples = loader, num_batches, num_samples

    def __iter__(self) -> Iterator[Any]:
        for batch in self.loader:
            self._received()
            images, texts = batch["images"], batch["input_ids"]
            yield {"image": images, "text": texts} if _HAS_TRAITS else (images, texts)

    def _received(self) -> None:
        """Called for each batch, before open_clip gets it."""


class OpenClipTrainingDataLoader(OpenClipDataLoader):
    """open_clip has no hooks, so this saves the position that ends each epoch, and logs."""

    def __init__(self, loader: Loader, args: Any) -> None:
        super().__init__(loader, len(loader), len(loader) * args.batch_size * args.world_size)
        self._args = args
        self._tensorboard: Any = None

    def __len__(self) -> int:
        return self.num_batches

    def _received(self) -> None:
        args, loader, ends_epoch = self._args, self.loader, LoaderControl(self.loader).ends_epoch
        accumulated = getattr(args, "accum_freq", 1)
        step, substep = divmod(loader.batches_done - 1, accumulated)
        if ends_epoch or (not substep and step % getattr(args, "log_every_n_steps", 100) == 0):
            steps = self.num_batches // accumulated
            self._log(metrics(loader), steps * loader.epoch + min(step, steps - 1))
        if ends_epoch and getattr(args, "checkpoint_path", None):
            states = all_states(loader)
            if getattr(args, "save_logs", args.rank == 0):
                write_states(Path(args.checkpoint_path, _state_name(loader.epoch + 1)), states)

    def _log(self, values: dict[str, float], step: int) -> None:
        args = self._args
        if args.rank:
            return
        if LoaderControl(self.loader).ends_epoch:
            logger.info("Data after epoch %d: %s", self.loader.epoch, values)
        for backend in ("wandb", "trackio"):
            if getattr(args, backend, False):
                getattr(their_train, backend).log(values, step=step)
        if getattr(args, "tensorboard_path", None):
            from torch.utils.tensorboard import SummaryWriter

            writer = self._tensorboard = self._tensorboard or SummaryWriter(args.tensorboard_path)
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()


@dataclass
class OpenClipDataInfo(their_data.DataInfo):
    """What `get_data` returns for one split. Its `set_epoch` reaches the loader."""

    def set_epoch(self, epoch: int) -> None:
        self.dataloader.loader.set_epoch(epoch)


def _training(args: Any, preprocess: Any, tokenizer: Any, epoch: int) -> OpenClipDataLoader:
    config = _config(args, args.train_data, preprocess, tokenizer, getattr(args, "train_data_upsampling_factors", None))
    samples = getattr(args, "train_num_samples", None) or _count(config.sources)
    if not samples:
        raise ConfigError(
            "The size of --train-data is not recorded beside it. Pass --train-num-samples, or record the size with "
            "'flamingo-data validate SHARDS --write-sizes'."
        )
    config = config.changed(
        batches_per_epoch=count_batches(samples, args.batch_size, args.world_size, args.workers),
        resampled=getattr(args, "dataset_resampled", False),
        rank=args.rank,
        world_size=args.world_size,
    )
    loader = LoaderControl.build(config, epoch=epoch)
    if epoch:
        _resume(loader, args, epoch)
    return OpenClipTrainingDataLoader(loader, args)


def _validation(args: Any, preprocess: Any, tokenizer: Any) -> OpenClipDataLoader:
    config = _config(args, args.val_data, preprocess, tokenizer)
    samples = getattr(args, "val_num_samples", None) or _count(config.sources) or 0
    # open_clip evaluates on its first rank alone.
    loader = LoaderControl.build(config.changed(evaluate=True, world_size=1))
    return OpenClipDataLoader(loader, -(-samples // args.batch_size), samples)


def _resume(loader: Loader, args: Any, epoch: int) -> None:
    checkpoint = getattr(args, "resume", None)
    folder = os.path.dirname(checkpoint.rstrip("/")) if checkpoint else getattr(args, "checkpoint_path", None) or ""
    file = os.path.join(folder, _state_name(epoch))
    try:
        LoaderControl(loader).resume(read_states(file))
    except FileNotFoundError:
        warnings.warn(
            f"{file} is missing, so epoch {epoch} starts a new order and samples may repeat. Keep that file beside "
            "its checkpoint to resume exactly.",
            stacklevel=4,
        )
        LoaderControl(loader).accept_new_order()


def _config(args: Any, shards: Any, preprocess: Any, tokenizer: Any, factors: str | None = None) -> LoaderConfig:
    members: dict[str, Any] = {}
    if json_keys := getattr(args, "json_text_key", None):
        members["txt"] = _json_captions(json_keys, getattr(args, "json_text_key_probs", None))
    elif (text_key := getattr(args, "text_key", None) or "txt") != "txt":
        members["txt"] = text_key.split(";")
    if (image_key := getattr(args, "image_key", None) or _THEIR_IMAGE_KEY) != _THEIR_IMAGE_KEY:
        members["jpg"] = image_key.split(";")
    patterns = shards.split("::") if isinstance(shards, str) else list(shards)
    sources = [TarSourceConfig(name="shards", shards=patterns, members=members)]
    if factors:
        sources = _upsampled(patterns, factors, members)
    keys = {"batch_size": args.batch_size, "workers": args.workers, "seed": getattr(args, "seed", 0)}
    if pixels := getattr(args, "max_image_pixels", None):
        keys["limits"] = {"pixels": pixels}
    return LoaderConfig.of(
        {**keys, "sources": sources, "task": "clip", "tokenizer": tokenizer, "image_processor": preprocess}
    )


def _json_captions(keys: str, weights: list[float] | None) -> list[str] | dict[str, float]:
    """Keys beyond the last weight have weight 0, and so serve only if the others are empty."""
    fields = [f"json[{key.strip()}]" for key in keys.split(";") if key.strip()]
    if not weights:
        return fields
    if len(weights) > len(fields):
        raise ConfigError(
            f"--json-text-key-probs has {len(weights)} numbers for {len(fields)} keys. Give one for each."
        )
    return {**dict.fromkeys(fields, 0), **dict(zip(fields, weights))}


def _upsampled(patterns: list[str], factors: str, members: dict[str, Any]) -> list[TarSourceConfig]:
    """open_clip's factor multiplies a source's share of the samples. A weight is the share itself."""
    try:
        numbers = [float(factor) for factor in factors.split("::")]
    except ValueError:
        numbers = []
    if len(numbers) != len(patterns):
        raise ConfigError(
            f"--train-data-upsampling-factors is {factors!r}. Give {len(patterns)} numbers, joined by '::' as the "
            "parts of --train-data are."
        )
    sources = [TarSourceConfig(shards=pattern, members=members) for pattern in patterns]
    sizes = [_count([source]) or 0 for source in sources]
    if not all(sizes):
        sizes = [len(source.open(Limits(), None)) for source in sources]
    return [
        TarSourceConfig(shards=pattern, members=members, weight=factor * size)
        for pattern, factor, size in zip(patterns, numbers, sizes)
    ]


def _count(sources: Any) -> int | None:
    counts = [source.open(Limits(), None).count_samples(ReadContext()) for source in sources]
    return None if None in counts else sum(counts)


def _is_webdataset(args: Any, shards: Any) -> bool:
    kind = getattr(args, "dataset_type", "auto")
    return bool(shards) and (kind == "webdataset" or (kind == "auto" and not str(shards).endswith((".csv", ".tsv"))))


def _state_name(epoch: int) -> str:
    return f"epoch_{epoch}.data.json"
