"""`step_loss`: a batch's part of the mean loss of an optimizer step, however the step's examples are spread."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import torch
from torch.nn import functional

from flamingo_data.batch import Batch, BatchInfo, info_of, with_info
from flamingo_data.errors import ConfigError
from flamingo_data.runtime.reductions import concatenated, mean_over_ranks
from flamingo_data.stream.stats import logger
from flamingo_data.text.labels import IGNORED
from flamingo_data.text.weights import WeightedLabels, has_token_labels

_TINY = torch.finfo(torch.float32).tiny


def step_loss(model: Callable[..., Any], batch: Any, *, group: Any = None) -> torch.Tensor:
    """Call `model` with the batch's fields as keywords, and return the loss to call `backward` on.

    Averaged over ranks and accumulated over a step, its gradients are those of the weighted mean over all of that
    step's trained tokens, or without such labels over its real rows. `model` returns its mean loss, (B, L, V) logits,
    or an object with either. All ranks must call it; `group` names them if they are not all processes.

    For an evaluation loader's batch it is that batch's own mean, and `batch.info.weight` says what it counts for.
    """
    info = _required_info(batch)
    inputs = {name: value for name, value in without_filler(batch, info).items() if name != "keys"}
    labels = inputs.get("labels")
    if isinstance(labels, WeightedLabels):
        mean = weighted_loss(model, model(**{**inputs, "labels": None}), labels)
    else:
        mean = _mean_loss(model, model(**inputs), inputs)
    if not (step := info.optimizer_step):
        return mean * bool(info.weight)
    if step.refusal:
        raise ConfigError(step.refusal)
    return mean * share(info.weight * step.divisor, mean_over_ranks(step.total_weight(), mean.device, group))


def gather_rows(features: torch.Tensor, batch: Any, *, group: Any = None) -> torch.Tensor:
    """All ranks' features of real rows, with gradients, for a contrastive loss. All ranks must call it."""
    return concatenated(features[: _required_info(batch).real_rows], group)


def share(weight: float | torch.Tensor, mean_total: torch.Tensor) -> torch.Tensor:
    """The factor for a batch's mean loss. Gradients are averaged over ranks, so the step's total is their mean too."""
    return weight / mean_total.clamp(min=_TINY)


def without_filler(batch: Mapping[str, Any], info: BatchInfo, stand_in_labels: bool = True) -> Any:
    """The batch in a form whose mean loss is finite and has no filler in it, unless `info.weight` is 0.

    Then every call into the model is still made, for the other ranks' sake, and the caller multiplies the loss by 0.
    """
    labels = batch.get("labels")
    if not info.weight and isinstance(labels, torch.Tensor) and stand_in_labels:
        return with_info({**batch, "labels": torch.zeros_like(labels)}, info)  # A mean over no labels is NaN.
    if has_token_labels(batch) or info.real_rows in (0, info.rows):
        return batch
    if any(value.ndim and len(value) != info.rows for value in batch.values() if isinstance(value, torch.Tensor)):
        logger.warning("A batch keeps its filler rows, since some of its tensors do not have one entry for each row.")
        return batch
    real = Batch({name: _first_rows(value, info) for name, value in batch.items()})
    return with_info(real, info.of_real_rows())


def weighted_loss(model: Any, outputs: Any, labels: WeightedLabels) -> torch.Tensor:
    """The weighted mean of the tokens' losses, from a call without labels."""
    logits = logits_of(outputs)
    if logits is None or logits.shape[:2] != labels.ids.shape:
        found = "no logits" if logits is None else f"logits of the shape {tuple(logits.shape)}"
        raise ConfigError(
            f"The loss needs (B, L, V) logits for labels of the shape {tuple(labels.ids.shape)}, but the model gave "
            f"{found}. Have it return them when labels is None."
        )
    labels = labels.to(logits.device)
    next_ids = functional.pad(labels.ids[:, 1:], (0, 1), value=IGNORED)  # Slicing the logits would copy them.
    losses, weights = token_losses(logits, next_ids)[:, :-1], labels.weights[:, 1:]
    return (losses * weights).sum() / weights.sum().clamp(min=_TINY) + _router_loss(model, outputs)


def token_losses(logits: torch.Tensor, next_ids: torch.Tensor) -> torch.Tensor:
    """The cross-entropy at each position, in float32, and 0 where the id is `IGNORED`."""
    losses = functional.cross_entropy(logits.flatten(0, -2).float(), next_ids.flatten(), reduction="none")
    return losses.view(next_ids.shape)


def logits_of(outputs: Any) -> torch.Tensor | None:
    logits = _field(outputs, "logits")
    return logits if isinstance(logits, torch.Tensor) and logits.ndim == 3 else None


def _mean_loss(model: Any, outputs: Any, inputs: Mapping[str, Any]) -> torch.Tensor:
    loss = _field(outputs, "loss")
    if isinstance(loss, torch.Tensor) and not loss.ndim:
        return loss
    if has_token_labels(inputs):
        return weighted_loss(model, outputs, WeightedLabels.of(inputs["labels"]))
    raise ConfigError("The model gave no mean loss. Pass step_loss a function of the batch's fields that returns it.")


def _field(outputs: Any, name: str) -> Any:
    """A bare tensor, or the first of a tuple, is whatever its shape says."""
    if isinstance(outputs, (torch.Tensor, tuple)):
        return outputs[0] if isinstance(outputs, tuple) else outputs
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def _router_loss(model: Any, outputs: Any) -> torch.Tensor | float:
    """What a mixture of experts adds to its own loss when it has labels."""
    balance = outputs.get("aux_loss") if isinstance(outputs, Mapping) else None
    config = getattr(getattr(model, "module", model), "config", None)
    if balance is None or config is None:
        return 0.0
    return balance * getattr(config, "text_config", config).router_aux_loss_coef


def _first_rows(value: Any, info: BatchInfo) -> Any:
    has_rows = isinstance(value, list) or (isinstance(value, torch.Tensor) and value.ndim)
    return value[: info.real_rows] if has_rows and len(value) == info.rows else value


def _required_info(batch: Any) -> BatchInfo:
    if info := info_of(batch):
        return info
    raise ConfigError(
        f"The loss needs the loader's own batch, with its info, and got a {type(batch).__name__}. Move a batch with "
        "batch.to(device), and change it in place. A task of your own must make its batches as dicts."
    )
