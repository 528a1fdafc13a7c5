"""What `Trainer` iterates in place of a `DataLoader`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from flamingo_data.batch import info_of, with_info
from flamingo_data.errors import ConfigError
from flamingo_data.formats.processor.packing.layouts import row_layout
from flamingo_data.integrations._shared import equalize_steps, place
from flamingo_data.integrations.accelerate import PreparedLoader, place_on
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.tasks.document import DocumentTask


def place_under_trainer(trainer: Any, loader: Loader) -> None:
    """Move `loader` to the data-parallel rank at which `trainer` runs this process."""
    _pack_for(trainer.model, loader)
    accelerator = trainer.accelerator
    shared_by = trainer.get_tp_size()
    if shared_by == 1 or getattr(accelerator, "parallelism_config", None):
        place_on(accelerator, loader)
    else:  # DeepSpeed's tensor parallelism, whose groups are neighbouring processes.
        place(loader, accelerator.process_index // shared_by, accelerator.num_processes // shared_by)
        equalize_steps(loader)


def _pack_for(model: Any, loader: Loader) -> None:
    """The loader had only the processor to go by, which several models share."""
    control, config = LoaderControl(loader), getattr(model, "config", None)
    packing, is_ours = control.config.packs, isinstance(control.spec.collator, DocumentTask)
    if not (packing and is_ours and loader.processor is not None and config and hasattr(config, "vision_config")):
        return
    layout = row_layout(loader.processor, packing.layout, config.to_dict())
    # A loader that has begun keeps its place, and the model's kernels then refuse its rows.
    if layout == "one_row" and not (control.spec.batching.joins_rows or loader.epoch or loader.batches_done):
        control.reconfigure(packing={**packing.given(), "layout": layout})


class TrainerDataLoader:
    """Gives a loader's batches on the device, as keywords for the model. It refuses to drop what the model needs."""

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self.loader, self._prepared = loader, PreparedLoader(trainer.accelerator, loader)
        model = trainer.accelerator.unwrap_model(trainer.model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT takes anything.
        parameters = inspect.signature(model.forward).parameters.values()
        self._model_name, self._removes = type(model).__name__, trainer.args.remove_unused_columns
        self._takes_more = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._named = {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
        self._labels = {"labels", "completion_mask", *trainer.label_names}
        self._trainers_epoch: int | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if LoaderControl(self.loader).config.evaluate:
            self.loader.set_epoch(self.loader.epoch)  # From the start, also after a pass that was cut short.
        return map(self._inputs, self._prepared)

    def set_epoch(self, epoch: int) -> None:
        """Only a change counts, since Trainer works its number out from lengths that may have changed."""
        if self._trainers_epoch not in (None, epoch):
            self.loader.set_epoch(self.loader.epoch + 1)
        self._trainers_epoch = epoch

    def _inputs(self, batch: Any) -> Any:
        arguments, info = self._arguments(batch), info_of(batch)
        if info:
            info.optimizer_step = None  # Trainer scales each batch's mean, so in `compute_loss` that is `step_loss`.
        return with_info(arguments, info)

    def _arguments(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise ConfigError(f"Trainer needs batches that are dicts, but the task makes a {type(batch).__name__}.")
        batch = {name: self._normalized(value, batch) for name, value in batch.items()}
        if not self._removes:
            return batch
        if self._named and (lost := [name for name in batch if name not in self._named and _matters(name, batch)]):
            raise ConfigError(
                f"{self._model_name}.forward has no argument {lost[0]!r}, so the model would train without it. Use a "
                "task that makes this model's inputs, or set remove_unused_columns=False and override compute_loss."
            )
        return {name: value for name, value in batch.items() if self._is_used(name, value)}

    def _is_used(self, name: str, value: Any) -> bool:
        is_number = isinstance(value, (torch.Tensor, int))
        return name in self._named or name in self._labels or (self._takes_more and is_number)

    def _normalized(self, value: Any, batch: Mapping[str, Any]) -> Any:
        has_bytes = getattr(value, "dtype", None) == torch.uint8 and value.ndim > 1
        is_raw = has_bytes and LoaderControl(self.loader).config.uint8_images
        return self.loader.normalize(value, batch.get("num_images")) if is_raw else value


def _matters(name: str, batch: Mapping[str, Any]) -> bool:
    """Whether the model must get this field: pixels, features, or the borders between packed examples.

    A model that takes `**kwargs` would accept these and ignore them.
    """
    if name == "images" and "num_images" in batch:
        return bool(batch["num_images"].any())
    value = batch[name]
    return name == "segment_ids" or (isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 2)
