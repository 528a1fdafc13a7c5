"""Keeps the rows that only fill a batch out of the loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flamingo_data.text.labels import IGNORED


def without_loss_from(batch: Any, row: int) -> Any:
    """A batch without `labels` stays as it is, and its trainer has to ask the loader which rows are filler."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if getattr(labels, "ndim", 0):
        batch["labels"][row:] = IGNORED
    return batch
