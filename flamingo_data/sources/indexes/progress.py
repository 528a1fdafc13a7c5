"""Spreads the reading of large files over the machine's cores, with a progress bar."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Callable, TypeVar

from flamingo_data.common.limits import MB
from flamingo_data.common.processes import usable_cores
from flamingo_data.common.subprocesses import yield_from_processes

T = TypeVar("T")
R = TypeVar("R")

# Less is read sooner than a process starts.
_BYTES_WORTH_A_PROCESS = 64 * MB


def on_all_cores(
    what: str, work: Callable[[T], Iterable[R | int]], items: Sequence[T], total_bytes: int
) -> Generator[R, None, None]:
    """The results that `work` yields for all items, in any order. An integer among them is bytes of progress."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # Its thread would outlive it, in a process that is about to fork.

    workers = min(usable_cores(), 1 + total_bytes // _BYTES_WORTH_A_PROCESS)
    seconds = 0.2 if sys.stderr and sys.stderr.isatty() else 30  # A log keeps every update.
    bar = Bar(desc=what, total=total_bytes, unit="B", unit_scale=True, leave=False, delay=1, mininterval=seconds)
    with bar, closing(yield_from_processes(work, items, workers)) as results:
        for result in results:
            if isinstance(result, int):
                bar.update(result)
            else:
                yield result
