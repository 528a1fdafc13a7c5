"""The last work on a batch, in the trainer's process: what was deferred is done, and arrays become tensors."""

from __future__ import annotations

import copy
from collections import UserDict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from flamingo_data.media.buffers import BufferPool, Deferred

NUMERIC_KINDS = "biufc"


def finish(batch: Any, pool: BufferPool) -> Any:
    """Run a batch's `Deferred` parts, and turn its arrays into tensors in the pool's memory."""

    def visit(value: Any, keeps_arrays: bool) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            return value if keeps_arrays or value.dtype.kind not in NUMERIC_KINDS else pool.copy_of(value)
        if kind is torch.Tensor and (array := as_array(value)) is not None:
            return pool.copy_of(array).view(value.dtype)
        if kind is list or kind is tuple:
            return kind([visit(item, keeps_arrays) for item in value])
        if isinstance(value, Deferred):
            return value.function(pool, *map(argument, value.arguments))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(visit(item, keeps_arrays) for item in value)
        if isinstance(value, (dict, UserDict)):  # A class such as BatchFeature has chosen between arrays and tensors.
            visited = copy.copy(value)
            for key, item in value.items():
                visited[key] = visit(item, keeps_arrays or kind is not dict)
            return visited
        return value

    def argument(value: Any) -> Any:
        return visit(value, True) if isinstance(value, Deferred) else value

    return visit(batch, False)


def as_array(tensor: torch.Tensor) -> NDArray[Any] | None:
    """A NumPy view of the tensor, or None if there can be none. NumPy has no bfloat16, so that comes as int16."""
    try:
        return (tensor.detach().view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor.detach()).numpy()
    except (TypeError, RuntimeError):
        return None


def as_tensor(array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(array).view(dtype)
