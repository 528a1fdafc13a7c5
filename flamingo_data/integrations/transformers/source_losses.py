"""Each source's mean token loss, for Trainer's log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from flamingo_data.batch import BatchInfo
from flamingo_data.integrations._shared import metric_name
from flamingo_data.loss import logits_of, token_losses
from flamingo_data.text.labels import IGNORED

# A float32 copy of all logits would take as much memory again as the loss does.
_POSITIONS_AT_ONCE = 1024


class SourceLosses:
    """Sums on the device, so that no step waits for it. The losses are unweighted, and so compare across runs."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._places = {name: place for place, name in enumerate(dict.fromkeys(names))}
        #: Losses, and their number. The last column takes what belongs to no example.
        self._sums = torch.zeros(2, len(self._places) + 1, device=device)

    @torch.no_grad()
    def add(self, outputs: Any, labels: torch.Tensor, info: BatchInfo) -> None:
        losses = _losses(outputs, labels)
        if losses is None:
            return
        owners = torch.full(labels.shape, len(self._places))
        for source, (row, start, stop) in zip(info.sources, info.spans):
            if stop or len(info.spans) == info.rows:  # An example that has its row alone needs no span.
                owners[row, start : stop or None] = self._places[source]
        device, trained = self._sums.device, labels[:, 1:] != IGNORED
        values = torch.stack([each.to(device, torch.float32).flatten() for each in (losses, trained)])
        self._sums.index_add_(1, owners[:, 1:].flatten().to(device, non_blocking=device.type == "cuda"), values)

    def take(self, accelerator: Any) -> dict[str, float]:
        """The means over all ranks since the last call. All ranks must call it."""
        losses, counts = accelerator.reduce(self._sums, "sum").tolist()
        self._sums.zero_()
        return {metric_name(f"loss/{name}"): losses[n] / counts[n] for name, n in self._places.items() if counts[n]}


def _losses(outputs: Any, labels: torch.Tensor) -> torch.Tensor | None:
    """The loss of each label but a row's first. None if the model gives no logits, as with Liger's kernels."""
    if (log_probs := getattr(outputs, "log_probs", None)) is not None:  # TRL's fused head.
        return -log_probs if log_probs.shape == labels[:, 1:].shape else None
    logits = logits_of(outputs)
    if logits is None or logits.shape[:2] != labels.shape:
        return None
    size = max(1, _POSITIONS_AT_ONCE // len(labels))
    parts = zip(logits[:, :-1].split(size, 1), labels[:, 1:].to(logits.device).split(size, 1))
    return torch.cat([token_losses(*part) for part in parts], 1)
