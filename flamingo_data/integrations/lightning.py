"""`DataModule(train, val=None)`, for PyTorch Lightning."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Callable, Union

from flamingo_data.batch import BatchInfo, with_info
from flamingo_data.config.files import Config
from flamingo_data.errors import ConfigError, StateError
from flamingo_data.integrations._lightning_dataloaders import LightningDataLoader, LightningTrainingDataLoader
from flamingo_data.integrations._shared import equalize_steps, place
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
        self._training: LightningTrainingDataLoader | None = None
        self._validation: LightningDataLoader | None = None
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
        self._start_over_after_restoring(trainer)
        if self._training and has_trained and self._saved is None:  # Lightning reloads, or fits once more.
            return self._training
        if self._saved is None and has_trained and trainer.ckpt_path and not self._restart_data:
            raise StateError(
                f"Cannot resume the data: {trainer.ckpt_path} has no state of {type(self).__qualname__}. Lightning "
                "files it under the name of the data module's class, so keep that name. For a checkpoint that another "
                "loader wrote, pass restart_data=True to start the data anew."
            )
        loader = self._make_loader(self._train, evaluate=False)
        self._training = LightningTrainingDataLoader(loader, trainer)
        if self._saved is not None:
            LoaderControl(loader).resume(self._saved)
            self._training.align_lightning()
        if not trainer._checkpoint_connector._loaded_checkpoint:  # Otherwise it is still restoring, and asks again.
            self._saved = None
        return self._training

    def val_dataloader(self) -> Any:
        if self._val is None:
            return []
        self._validation = self._validation or LightningDataLoader(self._make_loader(self._val, evaluate=True))
        return self._validation

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        dataloader = self._training if self._trainer().training else self._validation
        self.filler, info = dataloader.fetched.popleft() if dataloader and dataloader.fetched else ([], None)
        if info is None:
            return batch
        _keep_through_wrapper(self._trainer(), info)
        return with_info(batch, info)  # The precision plugin has rebuilt the batch.

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls it on all ranks, and keeps the first rank's result."""
        states = self._training.states() if self._training and self._saved is None else self._saved
        return {"ranks": states} if states else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._saved = state_dict["ranks"]

    def teardown(self, stage: str) -> None:
        self._saved = None  # Loaded for a validation, it must not steer a later fit.
        if self.trainer:
            vars(self.trainer.fit_loop).pop("on_load_checkpoint", None)
        for dataloader in filter(None, (self._training, self._validation)):
            dataloader.loader.close()

    def _start_over_after_restoring(self, trainer: Any) -> None:
        """`estimated_stepping_batches` asks for the data before the loops are restored, and under FSDP, DeepSpeed and
        model parallelism before our state is. Lightning has no hook for that, and would keep what it got.
        """
        loop = trainer.fit_loop

        def on_load_checkpoint(state: dict[str, Any]) -> None:
            del loop.on_load_checkpoint
            loop.on_load_checkpoint(state)
            if self._training:
                self._training.loader.close()
            self._training = loop._combined_loader = None

        loop.on_load_checkpoint = on_load_checkpoint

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


def _keep_through_wrapper(trainer: Any, info: BatchInfo) -> None:
    """DDP and FSDP may rebuild a step's batch on its way to the module's `forward`, which then runs the step."""
    module = trainer.lightning_module

    def restore(_: Any, args: tuple[Any, ...]) -> Any:
        hook.remove()
        return (with_info(args[0], info), *args[1:]) if args else None

    if trainer.strategy.model is not module:
        hook = module.register_forward_pre_hook(restore)
