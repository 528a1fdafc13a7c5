"""Evaluation whose loss and metrics do not depend on how the samples fell on ranks and batches."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from accelerate.utils import recursively_apply

from flamingo_data.batch import BatchInfo, info_of
from flamingo_data.errors import ConfigError
from flamingo_data.integrations.accelerate import gather_for_metrics
from flamingo_data.integrations.transformers._changed import changed
from flamingo_data.integrations.transformers.dataloader import TrainerDataLoader, place_under_trainer
from flamingo_data.integrations.transformers.loss import LossMixin
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.loss import without_filler
from flamingo_data.text.weights import WeightedLabels


class EvaluationMixin(LossMixin):
    """Lets Trainer evaluate and predict on a loader, and leaves its filler rows out of the results."""

    _evaluated: Loader | None = None

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not holds_loader(eval_dataset):
            return super().evaluate(eval_dataset, *args, **kwargs)
        with changed(self, eval_dataset=eval_dataset):  # TRL would preprocess an argument.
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
            changed(self, _evaluated=loader, gather_function=gather),
            changed(self.args, per_device_eval_batch_size=rows, average_tokens_across_devices=False),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        sums = {name: total.item() for name, total in self.accelerator.reduce(self._sums, "sum").items()}
        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if sums["weight"] and output.metrics and name in output.metrics:
            output.metrics[name] = sums["weighted_loss"] / sums["weight"]
        return output._replace(num_samples=int(sums["rows"]))

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        info = info_of(inputs)
        if self._evaluated is None or info is None:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        real: Any = without_filler(inputs, info, stand_in_labels=False)
        weight = self._weight(inputs, info)
        with self._weighting(model, inputs):
            loss, *rest = super().prediction_step(model, real, prediction_loss_only, *args, **kwargs)
        if loss is not None and weight:
            self._sums["weighted_loss"] += loss.mean().float() * weight
            self._sums["weight"] += weight
        self._sums["rows"] += info.real_rows
        rest = recursively_apply(lambda labels: labels.ids, rest, test_type=lambda x: isinstance(x, WeightedLabels))
        return loss, *(rest if real is inputs else recursively_apply(_with_all_rows, rest, info))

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


def _with_all_rows(values: torch.Tensor, info: BatchInfo) -> torch.Tensor:
    """Ranks gather equally many rows, and then drop the filler."""
    if not values.ndim or len(values) != info.real_rows:
        return values
    return torch.cat([values, values.new_zeros(info.rows - info.real_rows, *values.shape[1:])])
