"""Keeps the rows that only fill a batch out of the loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flamingo_data.text.labels import IGNORED


def without_loss_from(batch: Any, row: int) -> Any:
    """Mask the `labels` of the rows from `row` on. Without `labels`, `step_loss` and Trainer drop those rows."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if getattr(labels, "ndim", 0):
        batch["labels"][row:] = IGNORED
    elif not row and isinstance(batch, Mapping) and "completion_mask" in batch:
        batch["completion_mask"][:] = 0  # Preference pairs have it in the place of labels.
    return batch
