"""`Loader`, whose keywords are also the keys of a config."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from flamingo_data import checks
from flamingo_data.config.assembly import assemble
from flamingo_data.config.files import Config, read_config
from flamingo_data.config.loader import WINDOW_BYTES, WINDOW_SAMPLES, LoaderConfig
from flamingo_data.errors import ConfigError
from flamingo_data.runtime.controls import Controls
from flamingo_data.runtime.engine import Engine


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
        processes: int | None = None,
    ) -> None:
        keys = locals()
        self._start(LoaderConfig.of({name: keys[name] for name in LoaderConfig.model_fields}))

    def _start(self, config: LoaderConfig, state_name: str = "loader", epoch: int = 0) -> None:
        self._config = config
        self._spec, self._context, engine_options = assemble(config, state_name)
        self._engine = Engine(self._spec, epoch=epoch, **engine_options)
        #: The tokenizer that was given, or the one that the config names.
        self.tokenizer = self._context.tokenizer

    @classmethod
    def _of(cls, config: LoaderConfig, state_name: str = "loader", epoch: int = 0) -> Loader:
        """For tools and integrations. Unlike `set_epoch`, `epoch` leaves time to load a state."""
        loader = cls.__new__(cls)
        loader._start(config, state_name, epoch)
        return loader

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
        length = self._spec.epoch_length
        if length is None:
            raise TypeError("An evaluation pass has no length: it ends with its data.")
        return length

    def __bool__(self) -> bool:
        return True

    def normalize(self, images: torch.Tensor, num_images: torch.Tensor | None = None) -> torch.Tensor:
        """What `uint8_images` left undone, on the images' device. Given `num_images`, empty slots become zero."""
        if not self._context.uint8_images or images.dtype != torch.uint8:
            raise ConfigError("normalize() takes the uint8 images of a loader with uint8_images set.")
        if normalization := getattr(self._spec.collator, "normalization", None):
            return normalization(images)
        assert self._context.transform.recipe
        result = self._context.transform.recipe.normalization(images)
        if num_images is not None:
            empty = torch.arange(images.shape[1], device=images.device) >= num_images.to(images.device)[:, None]
            result.masked_fill_(empty.view(*empty.shape, *[1] * (images.ndim - 2)), 0)
        return result
