"""`loader = prepare(accelerator, loader)`, for Hugging Face Accelerate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import compress
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply, send_to_device

from flamingo_data.batch import OptimizerStep, info_of
from flamingo_data.common import checks
from flamingo_data.common.checks import NonNegative
from flamingo_data.errors import ConfigError
from flamingo_data.integrations._shared import all_states, equalize_steps, metrics, place
from flamingo_data.loader import Loader, LoaderControl

__all__ = ["prepare"]

_STEP_ACROSS_EPOCHS = OptimizerStep(
    refusal="step_loss needs steps that end with an epoch. Leave Accelerate's sync_with_dataloader on."
)


def prepare(accelerator: Accelerator, loader: Loader, *, log_every: int = 50) -> PreparedLoader:
    """Takes the place of `accelerator.prepare` for a `Loader`.

    Batches arrive on the device, and `save_state` and `load_state` carry every rank's position. Statistics go to the
    trackers every `log_every` batches and at an epoch's end, or never if it is 0.
    """
    if not isinstance(loader, Loader):
        raise ConfigError(f"prepare(accelerator, loader) takes a Loader, not a {type(loader).__name__}.")
    place_on(accelerator, loader)
    prepared = PreparedLoader(accelerator, loader, checks.validate(NonNegative, log_every, "log_every"))
    if not LoaderControl(loader).config.evaluate:
        accelerator.register_for_checkpointing(prepared)
    # Accelerate's own only drops a tail of the last batch, and filler may be anywhere.
    accelerator.gather_for_metrics = partial(gather_for_metrics, accelerator)
    return prepared


def place_on(accelerator: Accelerator, loader: Loader) -> None:
    """Move `loader` to the data-parallel rank at which `accelerator` runs this process."""
    parallelism = getattr(accelerator, "parallelism_config", None)
    if parallelism and parallelism.cp_size > 1 and LoaderControl(loader).config.packs:
        raise ConfigError(
            "Context parallelism replaces the model's attention mask with a causal one, so packed examples would see "
            "each other. Turn packing off, or set cp_size to 1."
        )
    if not parallelism or parallelism.data_parallel_size == accelerator.num_processes:
        place(loader, accelerator.process_index, accelerator.num_processes)
    elif parallelism.data_parallel_size == 1:
        place(loader, 0, 1)
    elif accelerator.torch_device_mesh is None:
        raise ConfigError("DeepSpeed's sequence parallelism needs a DataLoader. Use context parallelism (cp_size).")
    else:
        mesh = accelerator.torch_device_mesh[tuple(parallelism.dp_dim_names)]
        mesh = mesh._flatten("dp") if mesh.ndim > 1 else mesh
        place(loader, mesh.get_local_rank(), mesh.size(), mesh)
    equalize_steps(loader)


class PreparedLoader:
    """Has the attributes of its `Loader`, but its state is that of all ranks."""

    remainder = 0  # Accelerate reads this and `end_of_dataloader` from the loader that is being iterated.

    def __init__(self, accelerator: Accelerator, loader: Loader, log_every: int = 0) -> None:
        self.loader, self._accelerator, self._log_every = loader, accelerator, log_every
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> PreparedLoader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.loader.close()

    def __iter__(self) -> Iterator[Any]:
        accelerator, loader = self._accelerator, self.loader
        control, state = LoaderControl(loader), accelerator.gradient_state
        control.accumulate(state.num_steps)
        state._add_dataloader(self)
        try:
            for batch in loader:
                self.end_of_dataloader = control.ends_epoch  # Makes `accumulate` step on an epoch's last batch.
                if state.num_steps > 1 and not state.sync_with_dataloader and (info := info_of(batch)):
                    info.optimizer_step = info.optimizer_step and _STEP_ACROSS_EPOCHS
                self._log()
                # Only a copy to a CUDA device is ordered before the work that reads it.
                yield send_to_device(batch, accelerator.device, non_blocking=accelerator.device.type == "cuda")
        finally:
            self.end_of_dataloader = False
            state._remove_dataloader(self)

    @property
    def dataset(self) -> Any:
        raise AttributeError(
            "A Loader has no dataset, and needs no skip_first_batches: load_state has put it at the next batch."
        )

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call it, as they do in `save_state`, which keeps only the first rank's result."""
        return {"ranks": all_states(self.loader)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        LoaderControl(self.loader).resume(state["ranks"])

    def _log(self) -> None:
        loader = self.loader
        if not self._log_every or not self._accelerator.log_with or LoaderControl(loader).config.evaluate:
            return
        if self.end_of_dataloader or loader.batches_done % self._log_every == 0:
            values = metrics(loader)
            for tracker in self._accelerator.trackers:
                # wandb drops what is logged behind its step, so ours must not move that. `commit` joins the next row.
                if tracker.name == "wandb":
                    tracker.log(values, commit=False)
                else:
                    tracker.log(values, step=loader.step)


def gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """As `Accelerator.gather_for_metrics`, without filler rows, and without the values of ranks that had no other."""
    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    active = accelerator.gradient_state.active_dataloader
    if not isinstance(active, PreparedLoader):
        return gathered
    by_rank = gather_object([list(active.loader.filler)])
    rows = [not is_filler for rank in by_rank for is_filler in rank]
    if all(rows):
        return gathered

    def without_filler(values: Any) -> Any:
        each = len(values) // len(by_rank)
        keep = rows if len(values) == len(rows) else [not all(rank) for rank in by_rank for _ in range(each)]
        if len(keep) != len(values):
            raise ConfigError("gather_for_metrics cannot tell which values are filler. Give it one for each row.")
        return values[torch.tensor(keep)] if isinstance(values, torch.Tensor) else list(compress(values, keep))

    if isinstance(gathered, list) and (use_gather_object or not all(map(torch.is_tensor, gathered))):
        return without_filler(gathered)
    return recursively_apply(lambda tensor: without_filler(torch.atleast_1d(tensor)), gathered)
