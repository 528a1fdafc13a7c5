"""Tunes glibc's allocator in the worker process. With another C library it does nothing."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

from flamingo_data.common.limits import MB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 32 * MB
_GROWTH_BETWEEN_TRIMS = 48 * MB


class Heap:
    def __init__(self) -> None:
        """Make glibc keep freed memory.

        By default it returns each image's to the system, and page faults slow the next.
        """
        self._libc = ctypes.CDLL(None)
        #: What was resident at the first look after the last trim; None until then.
        self._working_set: int | None = 0
        with suppress(AttributeError):
            self._libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
            self._libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)

    def trim_if_grown(self) -> None:
        """Return free memory to the system.

        Windows are freed in shuffled order, which leaves holes that glibc would keep. What comes back at once is
        the workers' scratch memory, and trimming that again and again would only cost page faults.
        """
        with suppress(AttributeError, OSError):
            if self._working_set is None:
                self._working_set = _resident_bytes()
            elif _resident_bytes() > self._working_set + _GROWTH_BETWEEN_TRIMS:
                self._libc.malloc_trim(0)
                self._working_set = None


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
