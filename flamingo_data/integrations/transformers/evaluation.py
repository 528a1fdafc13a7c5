"""Evaluation whose loss and metrics do not depend on how the samples fell on ranks and batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from flamingo_data.errors import ConfigError
from flamingo_data.integrations.accelerate import gather_for_metrics
from flamingo_data.integrations.transformers.dataloader import TrainerDataLoader, place_under_trainer
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.text.labels import IGNORED


class EvaluationMixin(transformers.Trainer):
    """Lets Trainer evaluate and predict on a loader, and leaves its filler rows out of the results."""

    _evaluated: Loader | None = None

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not holds_loader(eval_dataset):
            return super().evaluate(eval_dataset, *args, **kwargs)
        with _changed(self, eval_dataset=eval_dataset):  # TRL would preprocess an argument.
            return super().evaluate(None, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given: Any = self.eval_dataset if eval_dataset is None or isinstance(eval_dataset, str) else eval_dataset
        given = given[eval_dataset] if isinstance(eval_dataset, str) else given
        return self._pass_over(given) if isinstance(given, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        is_ours = isinstance(test_dataset, Loader)
        return self._pass_over(test_dataset) if is_ours else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = dataloader.loader if isinstance(dataloader, TrainerDataLoader) else None
        if loader is None:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._sums = {name: torch.zeros(1, device=self.args.device) for name in ("weighted_loss", "weight", "rows")}
        rows = LoaderControl(loader).layout.batch_size or self.args.per_device_eval_batch_size
        gather = partial(gather_for_metrics, self.accelerator)
        with (
            _changed(self, _evaluated=loader, gather_function=gather),
            _changed(self.args, per_device_eval_batch_size=rows, average_tokens_across_devices=False),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        sums = {name: total.item() for name, total in self.accelerator.reduce(self._sums, "sum").items()}
        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if sums["weight"] and output.metrics and name in output.metrics:
            output.metrics[name] = sums["weighted_loss"] / sums["weight"]
        return output._replace(num_samples=int(sums["rows"]))

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        if self._evaluated is None:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        real = ~torch.tensor(self._evaluated.filler, dtype=torch.bool)
        weight = self._weight(inputs, int(real.sum()))
        if prediction_loss_only and "labels" not in inputs and real.any():
            inputs = _rows(inputs, real)  # No label marks the filler, so a loss such as CLIP's would count it.
        loss, *rest = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        if loss is not None and weight:
            self._sums["weighted_loss"] += loss.mean().float() * weight
            self._sums["weight"] += weight
        self._sums["rows"] += int(real.sum())
        return loss, *rest

    def _weight(self, inputs: Mapping[str, Any], rows: int) -> int:
        """How many terms the batch's loss is the mean of."""
        labels = inputs.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.ndim != 2 or labels.is_floating_point():
            return rows
        return int((labels[:, int(self._loss_shifts_labels) :] != IGNORED).sum())

    def _pass_over(self, loader: Loader) -> TrainerDataLoader:
        if not LoaderControl(loader).config.evaluate:
            raise ConfigError(
                "A training loader would give other batches at each evaluation. Make it with evaluate=True."
            )
        place_under_trainer(self, loader)
        return TrainerDataLoader(self, loader)


def holds_loader(dataset: Any) -> bool:
    """Whether a Trainer's dataset is a loader, or a dict with one among its values."""
    return any(isinstance(each, Loader) for each in (dataset.values() if isinstance(dataset, dict) else [dataset]))


def _rows(inputs: Mapping[str, Any], keep: torch.Tensor) -> dict[str, Any]:
    """The rows that `keep` marks. All are kept unless every tensor has an entry for each row."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    if any(value.shape[:1] != keep.shape for value in tensors.values()):
        return dict(inputs)
    return {**inputs, **{name: value[keep] for name, value in tensors.items()}}


@contextmanager
def _changed(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name, None) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)
