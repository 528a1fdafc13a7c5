"""Training: checkpoints carry every rank's position, and Trainer's counters follow the loader's."""

from __future__ import annotations

import inspect
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils.versions import require_version

from flamingo_data.common.files import atomic_write
from flamingo_data.errors import ConfigError, StateError
from flamingo_data.integrations._shared import all_states, metrics, read_states, write_states
from flamingo_data.integrations.transformers.dataloader import TrainerDataLoader, place_under_trainer
from flamingo_data.integrations.transformers.dpo import DATASETS, PairMixin
from flamingo_data.integrations.transformers.evaluation import holds_loader
from flamingo_data.integrations.transformers.source_losses import SourceLosses
from flamingo_data.loader import Loader, LoaderControl

# Before 5.25, Trainer counts a resumed epoch's steps from zero. Before 5.27.1, it carries the gradients of a pass's
# last batches into the next pass, and a checkpoint between the two loses them.
require_version(
    "transformers>=5.27.1",
    "An older Trainer takes other optimizer steps after a resume. Run: pip install -U transformers",
)

STATE_FILE = "loader_state.json"
#: The steps that the run's present settings would give from a fresh start.
_PLAN_FILE = "loader_plan.json"


class LoaderMixin(PairMixin):
    """Lets `train_dataset` and `eval_dataset` be loaders: `class Mine(LoaderMixin, SFTTrainer)`."""

    _first_state: dict[str, Any] | None = None
    #: The optimizer step whose batches were last fetched, and the state before them.
    _before_step: tuple[int, dict[str, Any]] | None = None
    #: The checkpoint from which the loader has resumed.
    _resumed_from: Path | None = None
    _fresh_steps: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_of_trl:
            super().__init__(*args, **kwargs)
            return
        import datasets

        # TRL insists on a `datasets.Dataset`, which it reads and tokenizes. It gets one that needs no work.
        given = {**inspect.signature(super().__init__).bind_partial(*args).arguments, **kwargs}
        loaders = {name: given[name] for name in DATASETS if holds_loader(given.get(name))}
        stand_in = datasets.Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]})
        instead = self._dpo_arguments(given) if loaders and self._is_dpo else dict.fromkeys(loaders, stand_in)
        super().__init__(**{**given, **instead})
        vars(self).update(loaders)

    @property
    def _loader(self) -> Loader | None:
        dataset: Any = self.train_dataset
        return dataset if isinstance(dataset, Loader) else None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if loader := self._loader:
            self._check_kind(loader)
            place_under_trainer(self, loader)
            self._adopt_batch_size(loader)
            if self._first_state is not None:  # As with a dataset, each call starts from the beginning.
                loader.load_state_dict(self._first_state)
            self._first_state, self._before_step = loader.state_dict(), None
            names = [source.name for source in LoaderControl(loader).spec.sources]
            self._source_losses = SourceLosses(names, self.args.device)
            is_latest = resume_from_checkpoint is True
            folder = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint
            self._resumed_from = Path(folder) if folder and self._resume(loader, Path(folder, STATE_FILE)) else None
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        return TrainerDataLoader(self, self._loader) if self._loader else super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return (
            dataloader
            if isinstance(dataloader, TrainerDataLoader)
            else super().get_resumed_dataloader(dataloader, num_batches)
        )

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._loader:
            self._before_step = self.state.global_step, self._loader.state_dict()
        return super().get_batch_samples(*args, **kwargs)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        epochs, per_epoch, *rest, steps = super().set_initial_training_values(*args, **kwargs)
        loader, self._fresh_steps = self._loader, steps
        if loader and self.args.max_steps > 0 and (self._resumed_from or LoaderControl(loader).config.is_one_pass):
            epochs = sys.maxsize  # Epochs may be, or have been, shorter than the length says.
        elif loader and self._resumed_from:
            steps = self._last_step(loader, self._resumed_from, per_epoch, steps)
        return epochs, per_epoch, *rest, steps

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._loader and self.control.should_log and "loss" in logs:  # Trainer's own call, which all ranks make.
            logs.update(self._source_losses.take(self.accelerator) if self._source_losses else {})
            logs.update(metrics(self._loader))
            tokens = sum(count for name, count in logs.items() if name.startswith("data/tokens_by_source/"))
            of_trl = getattr(self, "_metrics", {}).get("train", {})
            if tokens and "num_tokens" in of_trl:  # TRL counts positions: padding too, and Qwen's four times.
                of_trl["num_tokens"] = [tokens]
        super().log(logs, *args, **kwargs)

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The epoch, and the batches of it that are done. Trainer would divide its step by today's epoch length."""
        estimate = super()._init_training_state(max_steps, *args, **kwargs)
        if not (self._loader and self._resumed_from):
            return estimate
        done = 0 if self.args.ignore_data_skip else self._loader.batches_done
        return self._loader.epoch, done - done % self.args.gradient_accumulation_steps

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Trainer loads weights by the model's own names. Saved under a hub's older ones, they would be left out."""
        model = self.model
        if not (self._loader and isinstance(model, transformers.PreTrainedModel)):
            return super()._save_checkpoint(*args, **kwargs)
        vars(model)["save_pretrained"] = partial(model.save_pretrained, save_original_format=False)
        try:
            return super()._save_checkpoint(*args, **kwargs)
        finally:
            del vars(model)["save_pretrained"]

    def _save_rng_state(self, output_dir: str) -> None:
        """Save the loader's state too. This is the only hook that all ranks call with the checkpoint's folder."""
        super()._save_rng_state(output_dir)
        if self._loader:
            step, before = self._before_step or (None, None)
            # A checkpoint on SIGTERM may come between fetching a step's batches and training on them.
            states = all_states(self._loader, before if step == self.state.global_step else None)
            if self.args.should_save:
                write_states(Path(output_dir, STATE_FILE), states)
                if self._fresh_steps != self.state.max_steps:
                    with atomic_write(Path(output_dir, _PLAN_FILE)) as file:
                        file.write(json.dumps({"fresh_steps": self._fresh_steps}).encode())

    def _resume(self, loader: Loader, file: Path) -> bool:
        if not file.exists():
            if self.args.ignore_data_skip:
                return False
            raise StateError(
                f"Cannot resume the data: {file} is missing. Use a checkpoint that this Trainer saved without "
                "save_only_model, or set ignore_data_skip=True to start the data anew."
            )
        LoaderControl(loader).resume(read_states(file))
        return True

    def _last_step(self, loader: Loader, checkpoint: Path, per_epoch: int, fresh_steps: int) -> int:
        """Where a resumed run's epochs end. Trainer would take the steps that are done for steps of today's size."""
        saved, plan = read_states(checkpoint / TRAINER_STATE_NAME), checkpoint / _PLAN_FILE
        if fresh_steps == (read_states(plan)["fresh_steps"] if plan.exists() else saved["max_steps"]):
            return saved["max_steps"]
        done = loader.epoch * per_epoch + loader.batches_done // self.args.gradient_accumulation_steps
        return saved["global_step"] + fresh_steps - done

    def _adopt_batch_size(self, loader: Loader) -> None:
        """Set Trainer's batch size to the loader's, for its throughput figures and DeepSpeed's config."""
        control = LoaderControl(loader)
        rows, name = control.layout.batch_size, "per_device_train_batch_size"
        if control.config.evaluate:
            raise ConfigError("train_dataset has evaluate=True, so it is not shuffled. Use epoch_mode='pass'.")
        if self.args.auto_find_batch_size:
            raise ConfigError("auto_find_batch_size cannot change a Loader's batches. Set the loader's batch_size.")
        if rows is None or rows == self.args.train_batch_size:
            return
        if getattr(self.args, name) != getattr(type(self.args), name) or self.is_deepspeed_enabled:
            raise ConfigError(
                f"{name} asks for batches of {self.args.train_batch_size}, but the loader makes batches of {rows}. "
                "Set both to the same number."
            )
        self.args.per_device_train_batch_size, self._train_batch_size = max(1, rows // max(1, self.args.n_gpu)), rows


class Trainer(LoaderMixin):
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` may be loaders."""
