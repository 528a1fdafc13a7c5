"""Memory for batches, and the work on them that is left to the trainer's process."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Callable

import numpy as np
import torch
from numpy.typing import NDArray

_SMALLEST_POOLED_BYTES = 1 << 20
_MOST_IDLE_BLOCKS = 4
# Batches of patches differ in size. A block's pages take no memory until a larger one touches them.
_HEADROOM = 2


def _private_bytes(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)


#: Gives the bytes for finished images. A worker process puts memory here that the trainer can read as it is.
allocate: Callable[[int], NDArray[np.uint8]] = _private_bytes


def finished_pixels(shape: Sequence[int]) -> NDArray[np.uint8]:
    """Room for pixels that go into a batch as they are."""
    return allocate(math.prod(shape)).reshape(shape)


def finished_images(shapes: Sequence[tuple[int, ...]]) -> list[NDArray[np.uint8]]:
    """`finished_pixels` for several images, in one allocation."""
    if len(set(shapes)) == 1:
        return list(finished_pixels((len(shapes), *shapes[0])))
    ends = list(accumulate(map(math.prod, shapes)))
    return [part.reshape(shape) for part, shape in zip(np.split(allocate(ends[-1]), ends), shapes)]


class BufferPool:
    """Reuses the memory of batches that nobody holds any more: touching fresh pages costs more than filling them."""

    def __init__(self, pinned: bool = False) -> None:
        self.pinned = pinned
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_IDLE_BLOCKS)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.pinned or size < _SMALLEST_POOLED_BYTES:
            # torch pools pinned memory itself, and knows when a copy to the device has finished with it.
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self.pinned)
        block = self._block(size)
        # The tensor's storage holds this view, so it dies with the last tensor that shares the memory.
        view = block[:size]
        weakref.finalize(view, self._idle.append, block).atexit = False
        return torch.from_numpy(view).view(dtype).view(*shape)

    def copy_of(self, array: NDArray[Any]) -> torch.Tensor:
        if not self.pinned and array.nbytes < _SMALLEST_POOLED_BYTES:
            return torch.from_numpy(array.copy())
        out = self.empty(array.shape, torch.from_numpy(np.empty(0, array.dtype)).dtype)
        np.copyto(out.numpy(), array)
        return out

    def clear(self) -> None:
        self._idle.clear()

    def _block(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._idle)):
            block = self._idle.popleft()
            if size <= block.size <= 2 * _HEADROOM * size:
                return block
            self._idle.append(block)
        return np.empty(_HEADROOM * size, np.uint8)


class Deferred:
    """Stands in a batch for `function(pool, *arguments)`, which the trainer's process calls in a background thread.

    It lets compact data cross between processes. Arrays in `arguments` are only valid during the call.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments
