"""The class of a processor's batches. It has a file of its own, since importing it loads transformers."""

from __future__ import annotations

from typing import Any

from transformers import BatchFeature

from flamingo_data.text.weights import WeightedLabels


class ModelInputs(BatchFeature):
    """A `BatchFeature` that moves weighted labels too, and keeps its `info` when it is pickled."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        labels = self.data.get("labels")
        if not isinstance(labels, WeightedLabels):
            return super().to(*args, **kwargs)
        self.data["labels"] = labels.ids
        super().to(*args, **kwargs)
        ids = self.data["labels"]  # The weights follow it, and stay float32 whatever dtype was asked for.
        self.data["labels"] = WeightedLabels(ids, labels.weights.to(ids.device, non_blocking=ids.is_cuda))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
