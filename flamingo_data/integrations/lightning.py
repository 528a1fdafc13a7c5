"""`DataModule(train, val=None)`, for PyTorch Lightning."""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Callable, Union

from flamingo_data.config.files import Config
from flamingo_data.errors import ConfigError, StateError
from flamingo_data.integrations._shared import all_states, equalize_steps, metrics, place
from flamingo_data.loader import Loader, LoaderControl

# Lightning comes under two names, and a Trainer of one refuses the classes of the other.
_USES_OLD_NAME = "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not find_spec("lightning"))
if not TYPE_CHECKING and _USES_OLD_NAME and find_spec("pytorch_lightning"):
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

__all__ = ["DataModule"]

LoaderSetting = Union[Config, Callable[[], Loader]]


class DataModule(pl.LightningDataModule):
    """`train` and `val` are each a config, or a function that makes a `Loader`. They are made once ranks exist.

    `restart_data` accepts a checkpoint that holds no position, and then starts the data anew.
    """

    def __init__(self, train: LoaderSetting, val: LoaderSetting | None = None, *, restart_data: bool = False) -> None:
        super().__init__()
        if isinstance(train, Loader) or isinstance(val, Loader):
            raise ConfigError("Lightning starts its ranks later. Pass a config, or a function that makes the Loader.")
        self._train, self._val, self._restart_data = train, val, restart_data
        self._training: _TrainingDataLoader | None = None
        self._validation: _LightningDataLoader | None = None
        self._saved: list[Any] | None = None
        #: For each row of the batch that the step has in hand, whether it is filler.
        self.filler: list[bool] = []

    @property
    def train_loader(self) -> Loader | None:
        """For `stats()` and `normalize()`, once Lightning has asked for batches."""
        return self._training.loader if self._training else None

    @property
    def val_loader(self) -> Loader | None:
        return self._validation.loader if self._validation else None

    def train_dataloader(self) -> Any:
        trainer = self._trainer()
        has_trained = trainer.fit_loop.epoch_loop.batch_progress.total.processed > 0
        if self._training and has_trained and self._saved is None:  # Lightning reloads, or fits once more.
            return self._training
        if self._saved is None and has_trained and trainer.ckpt_path and not self._restart_data:
            raise StateError(
                f"Cannot resume the data: {trainer.ckpt_path} has no state of {type(self).__qualname__}. Lightning "
                "files it under the name of the data module's class, so keep that name. For a checkpoint that another "
                "loader wrote, pass restart_data=True to start the data anew."
            )
        loader = self._make_loader(self._train, evaluate=False)
        self._training = _TrainingDataLoader(loader, trainer)
        if self._saved is not None:
            LoaderControl(loader).resume(self._saved)
            self._training.align_lightning()
        self._saved = None
        return self._training

    def val_dataloader(self) -> Any:
        if self._val is None:
            return []
        self._validation = self._validation or _LightningDataLoader(self._make_loader(self._val, evaluate=True))
        return self._validation

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        dataloader = self._training if self._trainer().training else self._validation
        self.filler = dataloader.fillers.popleft() if dataloader and dataloader.fillers else []
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls it on all ranks, and keeps the first rank's result."""
        states = self._training.states() if self._training and self._saved is None else self._saved
        return {"ranks": states} if states else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._saved = state_dict["ranks"]

    def teardown(self, stage: str) -> None:
        self._saved = None  # Loaded for a validation, it must not steer a later fit.
        for dataloader in filter(None, (self._training, self._validation)):
            dataloader.loader.close()

    def _trainer(self) -> Any:
        if self.trainer is None:
            raise ConfigError("The loaders are made inside trainer.fit(model, datamodule=...), when ranks exist.")
        return self.trainer

    def _make_loader(self, setting: LoaderSetting, evaluate: bool) -> Loader:
        changes: dict[str, Any] = {"evaluate": True} if evaluate else {}
        loader = setting() if callable(setting) else Loader.from_config(setting, **changes)
        if not isinstance(loader, Loader) or LoaderControl(loader).config.evaluate != evaluate:
            raise ConfigError(f"{'val' if evaluate else 'train'} must make a Loader with evaluate={evaluate}.")
        trainer = self._trainer()
        mesh = trainer.strategy.device_mesh if isinstance(trainer.strategy, _MODEL_PARALLEL) else None
        group = None if mesh is None else mesh["data_parallel"]
        ranks = trainer.distributed_sampler_kwargs or {"rank": trainer.global_rank, "num_replicas": trainer.world_size}
        place(loader, ranks["rank"], ranks["num_replicas"], group)
        if isinstance(trainer.strategy, _SHARDED):
            equalize_steps(loader)
        return loader


_MODEL_PARALLEL = getattr(pl.strategies, "ModelParallelStrategy", ())
#: Strategies in which a forward pass needs all ranks.
_SHARDED = (_MODEL_PARALLEL, pl.strategies.FSDPStrategy, pl.strategies.DeepSpeedStrategy)


class _LightningDataLoader:
    """What Lightning iterates for a validation.

    It has no `len`: an evaluation's length is only an upper bound, and Lightning would miss its last batch.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        #: Without a length, Lightning fetches one batch ahead.
        self.fillers: deque[list[bool]] = deque(maxlen=2)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(self.loader.epoch)  # The sanity check and limit_val_batches cut a pass short.
        self.fillers.clear()
        for batch in self.loader:
            self.fillers.append(list(self.loader.filler))
            yield batch


class _TrainingDataLoader(_LightningDataLoader):
    """What Lightning iterates for training. It keeps the state after each batch, because Lightning fetches ahead."""

    def __init__(self, loader: Loader, trainer: Any) -> None:
        super().__init__(loader)
        self._trainer, self._progress = trainer, trainer.fit_loop.epoch_loop.batch_progress
        #: The last few states, by the number of batches that Lightning has processed once they hold.
        self._states: dict[int, dict[str, Any]] = {}
        self._val_check_batch: float | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        loader, trainer, limit = self.loader, self._trainer, self._limit()
        count = self._progress.total.processed
        if count + 1 in self._states and not self._step_fetches():
            loader.load_state_dict(self._states[count])  # Lightning fetched a batch, and dropped it.
        if limit and loader.batches_done >= limit and not LoaderControl(loader).ends_epoch:
            loader.set_epoch(loader.epoch + 1)
        if self._val_check_batch is not None:
            trainer.val_check_batch, self._val_check_batch = self._val_check_batch, None
        self._states = {count: loader.state_dict()}
        self.fillers.clear()
        for count, batch in enumerate(loader, count + 1):  # noqa: B020
            self._states[count] = loader.state_dict()
            self._states.pop(count - 3, None)
            self.fillers.append(list(loader.filler))
            is_last = LoaderControl(loader).ends_epoch or loader.batches_done == limit
            if is_last or (trainer.log_every_n_steps and count % trainer.log_every_n_steps == 0):
                self._log()
            if is_last:
                self._announce_last_batch()
            yield batch
            if is_last:
                return

    def states(self) -> list[Any]:
        """After the batches that were trained on, which may be fewer than were fetched."""
        state = None if self._step_fetches() else self._states.get(self._progress.total.processed)
        return all_states(self.loader, state)

    def align_lightning(self) -> None:
        """Set Lightning's batch counter from the loader's, which knows of a new world size and of a short pass."""
        epochs, progress, limit = self._trainer.fit_loop.epoch_progress.current, self._progress, self._limit()
        done = self.loader.batches_done
        if epochs.started == epochs.processed and done in (0, limit):  # Saved between two epochs.
            progress.reset_on_run()
            return
        if progress.is_last_batch:
            done = limit if limit and self._length() else 0
        progress.current.increment_by(done - progress.current.processed)

    def state_dict(self) -> dict[str, Any]:
        """Only tells Lightning that this resumes. It would not load a state after a finished epoch."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The `DataModule` has done it."""

    def _announce_last_batch(self) -> None:
        """If samples were skipped, a pass ends before its length, and Lightning would neither step nor validate."""
        trainer, fetcher = self._trainer, self._trainer.fit_loop._data_fetcher
        if fetcher.length is not None and fetcher.fetched + 1 < fetcher.length:
            fetcher.length = fetcher.fetched + 1
            if trainer.val_check_batch == trainer.num_training_batches:
                self._val_check_batch, trainer.val_check_batch = trainer.val_check_batch, float("inf")

    def _log(self) -> None:
        values = metrics(self.loader)
        for logger in self._trainer.loggers:
            logger.log_metrics(values, step=self._trainer.global_step)

    def _length(self) -> int | None:
        with suppress(TypeError):
            return len(self.loader)
        return None

    def _limit(self) -> int | None:
        """The most batches in one of Lightning's epochs."""
        limit, length = self._trainer.limit_train_batches, self._length()
        if isinstance(limit, int):
            return min(limit, length or limit)
        return length and int(length * limit)

    def _step_fetches(self) -> bool:
        return "dataloader_iter" in inspect.signature(self._trainer.lightning_module.training_step).parameters
