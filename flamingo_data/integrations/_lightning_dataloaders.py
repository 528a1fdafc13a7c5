"""What Lightning iterates in place of a `DataLoader`."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from flamingo_data.batch import BatchInfo, info_of
from flamingo_data.integrations._shared import all_states, metrics
from flamingo_data.loader import Loader, LoaderControl


class _FetchedBatch(NamedTuple):
    filler: list[bool]
    info: BatchInfo | None


class LightningDataLoader:
    """What Lightning iterates for a validation.

    It has no `len`: an evaluation's length is only an upper bound, and Lightning would miss its last batch.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        #: Without a length, Lightning fetches one batch ahead.
        self.fetched: deque[_FetchedBatch] = deque(maxlen=2)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(self.loader.epoch)  # The sanity check and limit_val_batches cut a pass short.
        self.fetched.clear()
        for batch in self.loader:
            self.fetched.append(_FetchedBatch(self.loader.filler, info_of(batch)))
            yield batch


class LightningTrainingDataLoader(LightningDataLoader):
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
        self.fetched.clear()
        LoaderControl(loader).accumulate(trainer.accumulate_grad_batches, limit)
        for count, batch in enumerate(loader, count + 1):  # noqa: B020
            self._states[count] = loader.state_dict()
            self._states.pop(count - 3, None)
            self.fetched.append(_FetchedBatch(loader.filler, info_of(batch)))
            is_last = LoaderControl(loader).ends_epoch or loader.batches_done == limit
            if is_last or (trainer.log_every_n_steps and count % trainer.log_every_n_steps == 0):
                self._log()
            if is_last:
                self._announce_last_batch()
            yield batch
            if is_last:
                return
            LoaderControl(loader).accumulate(trainer.accumulate_grad_batches, limit)  # A callback may have changed it.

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
