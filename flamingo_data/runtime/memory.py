"""Memory that a loader's processes share. It has no name to leak, and is freed when the last of them ends."""

from __future__ import annotations

import bisect
import ctypes
import fcntl
import mmap
import os
import tempfile
import threading
import weakref
from collections import deque
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flamingo_data.common.limits import MB

Memory = NDArray[np.uint8]

_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_SMALLEST_SEGMENT_BYTES = 16 * MB


class Segment(NamedTuple):
    """A part of the shared file that one process has claimed. It is mapped as a whole."""

    start: int
    size: int


class _Gap(NamedTuple):
    segment: Segment
    offset: int
    size: int


class SharedMemory:
    """One growing file. Each process allocates in segments of its own, and may read those of all."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = _nameless_file() if descriptor is None else descriptor
        self._lock = threading.RLock()
        self._maps: dict[Segment, mmap.mmap] = {}
        self._by_address: list[tuple[int, Segment]] = []
        self._gaps: list[_Gap] = []
        self._returned: deque[_Gap] = deque()  # The garbage collector adds to it, from any thread at any time.
        self._claimed_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (reduction.DupFd(self._descriptor),)

    def allocate(self, size: int) -> Memory:
        """An array of `size` bytes in shared memory. The room is reused once it and all its views are gone."""
        gap = self._reserve(size + -size % _ALIGNMENT)
        array = np.frombuffer(self._maps[gap.segment], np.uint8, size, gap.offset)
        weakref.finalize(array, self._returned.append, gap).atexit = False
        return array

    def view(self, segment: Segment) -> Memory:
        """A new array over a whole segment."""
        with self._lock:
            if segment not in self._maps:
                self._maps[segment] = mmap.mmap(self._descriptor, segment.size, offset=segment.start)
                address = _address(np.frombuffer(self._maps[segment], np.uint8))
                self._by_address = sorted([*self._by_address, (address, segment)])
            return np.frombuffer(self._maps[segment], np.uint8)

    def find(self, array: NDArray[Any]) -> tuple[Segment, int] | None:
        """The segment that holds a writable and contiguous `array`, and its offset there."""
        address, known = _address(array), self._by_address
        if index := bisect.bisect(known, (address + 1,)):
            start, segment = known[index - 1]
            if address < start + segment.size:
                return segment, address - start
        return None

    def close(self) -> None:
        """Close the file. Arrays that are still held stay valid."""
        self._maps, self._by_address = {}, []
        os.close(self._descriptor)

    def _reserve(self, size: int) -> _Gap:
        """Take `size` bytes from the first gap that fits, which keeps the touched pages few."""
        with self._lock:
            while self._returned:
                self._merge(self._returned.popleft())
            index = next((index for index, gap in enumerate(self._gaps) if gap.size >= size), None)
            if index is None:
                self._gaps.append(self._claim(size))
                index = -1
            segment, offset, room = self._gaps[index]
            if room == size:
                del self._gaps[index]
            else:
                self._gaps[index] = _Gap(segment, offset + size, room - size)
            return _Gap(segment, offset, size)

    def _merge(self, gap: _Gap) -> None:
        index = bisect.bisect(self._gaps, gap)
        self._gaps.insert(index, gap)
        for first in index, index - 1:
            if 0 <= first < len(self._gaps) - 1:
                left, right = self._gaps[first : first + 2]
                if (left.segment, left.offset + left.size) == (right.segment, right.offset):
                    self._gaps[first : first + 2] = [_Gap(left.segment, left.offset, left.size + right.size)]

    def _claim(self, least: int) -> _Gap:
        size = max(least + -least % mmap.ALLOCATIONGRANULARITY, self._claimed_bytes, _SMALLEST_SEGMENT_BYTES)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            segment = Segment(os.fstat(self._descriptor).st_size, size)
            os.ftruncate(self._descriptor, segment.start + size)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        self._claimed_bytes += size
        self.view(segment)
        return _Gap(segment, 0, size)


def _nameless_file() -> int:
    """Open a file in memory that does not count against a container's small /dev/shm.

    It calls libc, since conda's Python lacks `os.memfd_create`.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "memfd_create"):
        if (descriptor := int(libc.memfd_create(b"flamingo_data", _CLOSE_ON_EXEC))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor
    with tempfile.TemporaryFile() as file:  # Only Linux has that call.
        return os.dup(file.fileno())


def _inherited(duplicate: Any) -> SharedMemory:
    return SharedMemory(duplicate.detach())


def _address(array: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # NumPy's own ways take four times as long.
