"""Makes Trainer's loss the weighted mean over all trained tokens of an optimizer step, with no filler in it.

`compute_loss`, whoever wrote it, gets no `num_items_in_batch` and so returns its batch's mean. That is then scaled by
the batch's share of the step. Weights go in where the model is called, so they too reach any `compute_loss`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from flamingo_data.batch import BatchInfo, info_of, with_info
from flamingo_data.errors import ConfigError
from flamingo_data.integrations.transformers._changed import changed
from flamingo_data.integrations.transformers.source_losses import SourceLosses
from flamingo_data.loss import share, weighted_loss, without_filler
from flamingo_data.runtime.reductions import mean_over_ranks
from flamingo_data.text.labels import IGNORED
from flamingo_data.text.weights import WeightedLabels, has_token_labels, without_weights


class LossMixin(transformers.Trainer):
    _source_losses: SourceLosses | None = None
    #: The weight of the present step's batches, as the mean over ranks.
    _step_weight: torch.Tensor

    @property
    def _scales_loss(self) -> bool:
        """False if the trainer says how its loss is scaled, or splits a batch among devices after we have seen it."""
        is_own = self.loss_is_scaled_for_ga is not None or self.compute_loss_func is not None
        return not is_own and self.args.n_gpu <= 1 and self.get_cp_size() == self.get_sp_size() == 1

    @property
    def _is_of_trl(self) -> bool:
        return any(base.__module__.startswith("trl.") for base in type(self).__mro__)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        if batches and self._scales_loss and info_of(batches[0]):
            own, device = sum(self._weight(batch, batch.info) for batch in batches), self.args.device
            is_shared = self.args.average_tokens_across_devices
            self._step_weight = mean_over_ranks(own, device) if is_shared else torch.tensor(own, device=device)
        return batches, count

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._scales_loss and (info := info_of(inputs))):
            return super().training_step(model, inputs, *args, **kwargs)
        # Trainer divides a mean by the number of batches in the step.
        factor = share(self._weight(inputs, info) * self.current_gradient_accumulation_steps, self._step_weight)
        compute_mean = self.compute_loss

        def compute_loss(model: Any, *args: Any, **kwargs: Any) -> Any:
            with self._watching_sources(model, inputs, info), self._weighting(model, inputs):
                return compute_mean(model, *args, **kwargs) * factor

        with changed(self, compute_loss=compute_loss):
            return super().training_step(model, self._without_filler(inputs, info), *args, **kwargs)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if batch_samples and self._scales_loss and info_of(batch_samples[0]):
            return None
        return super()._get_num_items_in_batch([*map(without_weights, batch_samples)], device)

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)  # It rebuilds the mapping.
        return with_info(prepared, info) if (info := info_of(inputs)) else prepared

    def _weight(self, inputs: Mapping[str, Any], info: BatchInfo) -> float:
        """How many terms the batch's loss is the mean of. `info.weight` takes labels to be those of a causal model."""
        is_causal = self._loss_shifts_labels or any(span.stop for span in info.spans)
        return info.weight if is_causal or not has_token_labels(inputs) else int((inputs["labels"] != IGNORED).sum())

    def _without_filler(self, inputs: Any, info: BatchInfo) -> Any:
        # TRL's own loss is 0 without labels, and its metrics would count any that we made up.
        is_finite = (self._is_of_trl and self.label_smoother is None) or bool(self._weight(inputs, info))
        return without_filler(inputs, info, stand_in_labels=not is_finite)

    @contextmanager
    def _watching_sources(self, model: Any, inputs: Any, info: BatchInfo) -> Iterator[None]:
        labels, losses = without_weights(inputs).get("labels"), self._source_losses
        if not (losses and has_token_labels(inputs)):
            yield
            return
        with model.register_forward_hook(lambda _, __, outputs: losses.add(outputs, labels, info)):
            yield

    @contextmanager
    def _weighting(self, model: Any, inputs: Any) -> Iterator[None]:
        """Within it, the model takes `WeightedLabels`, and its loss is their weighted mean."""
        labels = inputs.get("labels")
        if not (isinstance(labels, WeightedLabels) and self._scales_loss):
            yield
            return
        if self.label_smoother or getattr(self.args, "loss_type", None) == "dft":
            raise ConfigError("Tokens with weights go with neither label smoothing nor TRL's dft. Turn that off.")
        has_labels = False

        def before(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal has_labels
            has_labels = isinstance(kwargs.get("labels"), WeightedLabels)
            plain = labels.ids if kwargs.get("fused_lm_head") else None
            return (args, {**kwargs, "labels": plain}) if has_labels else None

        def after(_: Any, __: Any, outputs: Any) -> Any:
            return _with_weighted_loss(self.accelerator.unwrap_model(model), outputs, labels) if has_labels else None

        with model.register_forward_pre_hook(before, with_kwargs=True), model.register_forward_hook(after):
            yield


def _with_weighted_loss(model: Any, outputs: Any, labels: WeightedLabels) -> Any:
    if getattr(outputs, "log_probs", None) is not None:  # TRL's fused head gives no logits, and TRL takes their mean.
        weights = labels.weights[:, 1:].to(outputs.log_probs.device)
        outputs.log_probs = outputs.log_probs * weights * share(outputs.label_mask.sum(), weights.sum())
        return outputs
    loss = weighted_loss(model, outputs, labels)
    if not isinstance(outputs, MutableMapping):
        return loss, *(outputs if isinstance(outputs, tuple) else [outputs])
    outputs["loss"] = loss
    return outputs
