"""Labels whose tokens count unequally in the loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from flamingo_data.errors import ConfigError
from flamingo_data.text.labels import IGNORED

_NEEDS_WEIGHTS = (
    "This batch's tokens have weights, from loss_weighting or from its turns, and a model's own loss would drop them. "
    "Use flamingo_data.step_loss(model, batch) or our Trainer; or, for a loss of your own, labels.ids and "
    "labels.weights."
)


class WeightedLabels:
    """Takes the place of `labels`. It is no tensor, so that a loss that knows nothing of weights fails."""

    def __init__(self, ids: torch.Tensor, weights: torch.Tensor) -> None:
        #: Both are (B, L) and unshifted. A weight is float32, and 0 where there is no label.
        self.ids, self.weights = ids, weights

    @classmethod
    def of(cls, labels: torch.Tensor | WeightedLabels) -> WeightedLabels:
        """Any batch's `labels` in this form."""
        if isinstance(labels, WeightedLabels):
            return labels
        weights = (labels != IGNORED).float()
        weights[:, :1] = 0  # Nothing predicts a first token.
        return cls(labels, weights)

    def to(self, device: Any, non_blocking: bool = False) -> WeightedLabels:
        return WeightedLabels(*(each.to(device, non_blocking=non_blocking) for each in (self.ids, self.weights)))

    def pin_memory(self) -> WeightedLabels:
        return WeightedLabels(self.ids.pin_memory(), self.weights.pin_memory())

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ConfigError(_NEEDS_WEIGHTS)

    __getitem__ = __setitem__ = __eq__ = __ne__ = __ge__ = __gt__ = __lt__ = __torch_function__
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"WeightedLabels has no {name!r}. {_NEEDS_WEIGHTS}")


def without_weights(batch: Any) -> Any:
    """The batch with plain `labels`, for code that computes no loss from them."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return {**batch, "labels": labels.ids} if isinstance(labels, WeightedLabels) else batch


def has_token_labels(batch: Any) -> bool:
    """Whether its `labels` are (B, L) ids, and not classes or absent."""
    labels = without_weights(batch).get("labels") if isinstance(batch, Mapping) else None
    return getattr(labels, "ndim", 0) == 2 and "int" in str(getattr(labels, "dtype", ""))
