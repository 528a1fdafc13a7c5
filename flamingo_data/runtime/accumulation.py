"""Groups a rank's batches into optimizer steps, counted from each epoch's start."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from flamingo_data.batch import BatchInfo, OptimizerStep
from flamingo_data.state.epochs import Progress


class Accumulation:
    def __init__(self) -> None:
        #: A framework's batches in a step. It divides each loss by that number, even in an epoch's shorter last step.
        self.framework_batches = 1
        #: Where a framework cuts its epochs short.
        self.epoch_limit: int | None = None
        self._open = OptimizerStep()
        self._next: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The open step reads ahead in the original loader, so a copy opens its own."""
        return {**vars(self), "_open": OptimizerStep()}

    def add(
        self,
        info: BatchInfo,
        progress: Progress,
        batches_per_step: int,
        epoch_length: int | None,
        weight_ahead: Callable[[int], float],
    ) -> None:
        """Put the batch that has led to `progress` into its step. `weight_ahead` is a method of the loader."""
        if not self._open.batches_left or self._next != (progress.epoch, progress.done):
            self._open.batches_left = 0  # The loader was moved in mid-step.
            self._open = OptimizerStep(divisor=self.framework_batches, weight_ahead=_weakly(weight_ahead))
        ends = [end - progress.done for end in (epoch_length, self.epoch_limit) if end and end >= progress.done]
        left = -progress.done % (self.framework_batches if self.framework_batches > 1 else batches_per_step)
        step, self._next = self._open, (progress.epoch, progress.done + 1)
        step.weight += info.weight
        step.batches_left = 0 if progress.finished else min([left, *ends])
        info.optimizer_step, info.ends_step = step, not step.batches_left


def _weakly(weight_ahead: Callable[[int], float]) -> Callable[[int], float]:
    """A batch must not keep its loader alive."""
    reference = weakref.WeakMethod(weight_ahead)
    return lambda batches: method(batches) if (method := reference()) else 0.0
