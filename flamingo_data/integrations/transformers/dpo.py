"""What TRL's `DPOTrainer` needs to train on a loader of preference pairs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Callable

import torch
import transformers

from flamingo_data.batch import info_of
from flamingo_data.errors import ConfigError
from flamingo_data.integrations.transformers._changed import changed
from flamingo_data.integrations.transformers.dataloader import TrainerDataLoader
from flamingo_data.integrations.transformers.evaluation import EvaluationMixin
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.tasks.preference import PreferenceTask

DATASETS = ("train_dataset", "eval_dataset")
_LIBRARIES = ("transformers", "trl", "flamingo_data")
# TRL writes this over its default in the very config that it is given, which may serve a second trainer.
_AFTER_AUTO = ("pad_to_multiple_of", 128)
_NO_SECOND_PASS = "a stream is not read ahead of training. Without it, the reference model runs in each step"
_NO_LOGITS = "the last batches differ in size among the ranks, so their logits cannot be gathered"
_PADDED = "the loader pads each batch to its longest row"
#: Options of `DPOConfig` that must keep their defaults, and why.
_REFUSED_OPTIONS = {
    "precompute_ref_log_probs": _NO_SECOND_PASS,
    "precompute_ref_batch_size": _NO_SECOND_PASS,
    "padding_free": _PADDED,
    "pad_to_multiple_of": _PADDED,
    "truncation_mode": "the loader cuts answers at their end, and never a prompt",
}
_REFUSED_ARGUMENTS = {
    "data_collator": "the loader makes the batches",
    "compute_metrics": _NO_LOGITS,
}


class PairMixin(EvaluationMixin):
    """Keeps short batches and filler from distorting the loss and the metrics of a `DPOTrainer`."""

    @property
    def _is_dpo(self) -> bool:
        return any(base.__name__ == "DPOTrainer" and base.__module__.startswith("trl.") for base in type(self).__mro__)

    @property
    def _scales_loss(self) -> bool:
        return self._is_dpo or super()._scales_loss  # Its loss is the mean over a batch's pairs.

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_dpo and (info := info_of(inputs))):
            return super().compute_loss(model, inputs, *args, **kwargs)
        accelerator = self.accelerator
        pairs = accelerator.gather(torch.tensor([info.real_rows], device=accelerator.device))
        with changed(accelerator, gather=partial(_gather_real, accelerator.gather, pairs)):  # For TRL's metrics.
            loss: Any = super().compute_loss(model, inputs, *args, **kwargs)
        return loss if info.real_rows else loss.nan_to_num()  # The `sft` loss of filler is a mean over no tokens.

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if self._is_dpo and isinstance(test_dataset, Loader):
            raise ConfigError(f"DPOTrainer's predict does not go with a loader: {_NO_LOGITS}. Call evaluate.")
        return super().get_test_dataloader(test_dataset)

    def _pass_over(self, loader: Loader) -> TrainerDataLoader:
        self._check_kind(loader)
        return super()._pass_over(loader)

    def _check_kind(self, loader: Loader) -> None:
        has_pairs = isinstance(LoaderControl(loader).spec.collator, PreferenceTask)
        if self._is_dpo and not has_pairs:
            raise ConfigError("DPOTrainer needs pairs. Give its loaders 'task: preference'.")
        has_own_loss = any(
            "compute_loss" in vars(base) and base.__module__.partition(".")[0] not in _LIBRARIES
            for base in type(self).__mro__
        )
        if has_pairs and not (self._is_dpo or has_own_loss):
            raise ConfigError("A loader of preference pairs needs TRL's DPOTrainer, or a compute_loss of your own.")

    def _dpo_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What to give TRL in the place of these, which hold loaders. Refuses what a stream cannot honour."""
        import datasets

        loaders, args = _loaders_in(given), given.get("args")
        _refuse_options(given)
        for loader in loaders:
            self._check_kind(loader)
            most = {source.task.options()["max_tokens"] for source in LoaderControl(loader).spec.sources}
            if args and args.max_length not in (None, type(args).max_length) and most != {args.max_length}:
                raise ConfigError(
                    f"DPOConfig's max_length is {args.max_length}, but the loader cuts at its task's max_tokens, "
                    f"{max(most)}. Set that, and leave max_length out."
                )
        processor = given.get("processing_class") or loaders[0].processor or loaders[0].tokenizer
        columns: dict[str, Any] = {"prompt": ["a"], "chosen": [" b"], "rejected": [" c"]}
        if isinstance(processor, transformers.ProcessorMixin):  # TRL then checks how the model attends to images.
            columns["images"] = [[]]
        stand_ins = {name: datasets.Dataset.from_dict(columns) for name in DATASETS if given.get(name) is not None}
        return {**stand_ins, "processing_class": processor}


def _loaders_in(given: Mapping[str, Any]) -> list[Loader]:
    """TRL decides by `train_dataset` how it reads every data set, and it only sees a stand-in of that."""
    loaders = []
    for name in DATASETS:
        held = given.get(name)
        for each in held.values() if isinstance(held, dict) else [] if held is None else [held]:
            if not isinstance(each, Loader):
                raise ConfigError(f"Beside a loader, DPOTrainer's {name} must be a loader too.")
            loaders.append(each)
    return loaders


def _refuse_options(given: Mapping[str, Any]) -> None:
    args = given.get("args")
    for name, reason in _REFUSED_OPTIONS.items() if args else ():
        value = getattr(args, name)
        if value not in (None, getattr(type(args), name)) and (name, value) != _AFTER_AUTO:
            raise ConfigError(f"DPOConfig's {name}={value!r} does not go with a loader: {reason}. Leave it out.")
    for name, reason in _REFUSED_ARGUMENTS.items():
        if given.get(name) is not None:
            raise ConfigError(f"DPOTrainer's {name} does not go with a loader: {reason}. Leave it out.")


def _gather_real(gather: Callable[[Any], Any], pairs: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Gathers a value for each pair, or one for the batch, without those of filler. `pairs` counts each rank's."""
    counts = pairs if values.ndim else pairs.clamp(max=1)
    width = max(1, int(counts.max()))
    own = torch.atleast_1d(values.detach())[:width]
    gathered = gather(torch.nn.functional.pad(own, (0, width - len(own)))).view(len(counts), width)
    real: torch.Tensor = gathered[torch.arange(width, device=counts.device) < counts[:, None]]
    return real
