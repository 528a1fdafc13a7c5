"""Carries a batch's arrays between processes, through shared memory that is reused and has no name to leak."""

from __future__ import annotations

import mmap
import os
import tempfile
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from flamingo_data.media.buffers import BufferPool, Deferred

_ALIGNMENT = 64
_SHAREABLE_KINDS = "biufc"


class _Stored(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: str


class Slot:
    """Room for one batch. It grows as needed, and is freed when both processes have closed it or died."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory: mmap.mmap | None = None

    @classmethod
    def create(cls) -> Slot:
        if hasattr(os, "memfd_create"):  # It does not count against a container's small /dev/shm.
            return cls(os.memfd_create("flamingo_data"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def store(self, batch: Any) -> tuple[Any, int]:
        """Copy the arrays in, and return the batch with stand-ins for them, and the bytes used."""
        arrays: list[tuple[_Stored, NDArray[Any]]] = []
        size = 0

        def reserve(value: Any) -> Any:
            nonlocal size
            if isinstance(value, Deferred):
                return Deferred(value.function, *_map_leaves(value.arguments, reserve))
            if isinstance(value, torch.Tensor) and value.dtype is torch.bfloat16:  # NumPy has no such type.
                return Deferred(_as_bfloat16, reserve(value.detach().view(torch.int16)))
            array = _shareable(value)
            if array is None:
                return value
            arrays.append((_Stored(size, array.shape, array.dtype.str), array))
            size += array.nbytes + -array.nbytes % _ALIGNMENT
            return arrays[-1][0]

        outline = _map_leaves(batch, reserve)
        if size >= os.fstat(self.descriptor).st_size:
            os.ftruncate(self.descriptor, size + size // 4 + mmap.PAGESIZE)
        self._map(size)
        for stored, array in arrays:
            np.copyto(self._view(stored), array)
        return outline, size

    def load(self, outline: Any, size: int, pool: BufferPool) -> Any:
        """The finished batch, which shares no memory with this slot."""
        self._map(size)
        return finish(outline, pool, self._view)

    def _map(self, size: int) -> None:
        if self._memory is None or len(self._memory) < size:
            self._memory = mmap.mmap(self.descriptor, 0)

    def _view(self, value: Any) -> Any:
        if type(value) is not _Stored:
            return value
        return np.ndarray(value.shape, value.dtype, self._memory, value.offset)

    def close(self) -> None:
        self._memory = None
        os.close(self.descriptor)


def finish(batch: Any, pool: BufferPool, resolve: Callable[[Any], Any] = lambda value: value) -> Any:
    """Run what was deferred, and turn arrays into tensors."""

    def argument(value: Any) -> Any:
        if isinstance(value, Deferred):
            return value.function(pool, *_map_leaves(value.arguments, argument))
        array = _shareable(value := resolve(value))
        return value if array is None else array

    def leaf(value: Any) -> Any:
        if isinstance(value, Deferred):
            return argument(value)
        array = _shareable(value := resolve(value))
        return value if array is None else pool.copy_of(array)

    return _map_leaves(batch, leaf)


def _as_bfloat16(pool: BufferPool, bits: NDArray[np.int16]) -> torch.Tensor:
    return pool.copy_of(bits).view(torch.bfloat16)


def _shareable(value: Any) -> NDArray[Any] | None:
    if type(value) is torch.Tensor:
        try:
            value = value.detach().numpy()
        except (TypeError, RuntimeError):
            return None
    return value if type(value) is np.ndarray and value.dtype.kind in _SHAREABLE_KINDS else None


def _map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind is str or value is None:
        return value
    if kind is dict:
        return {key: _map_leaves(item, function) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([_map_leaves(item, function) for item in value])
    if kind is not _Stored and isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_map_leaves(item, function) for item in value)
    return function(value)
