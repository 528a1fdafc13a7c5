"""Runs a function over many items in child processes that never outlive their parent."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterable
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any, Callable, TypeVar

from flamingo_data.errors import WorkerError

T = TypeVar("T")
R = TypeVar("R")

_function: Callable[[Any], Any]  # Set in each child, so that it crosses once and not with every item.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers() -> int:
    return min(usable_cores(), 16)


def map_in_processes(function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Yield results as they finish. Closing the generator ends the children at once."""
    if workers <= 1:
        yield from map(function, items)
        return
    # A fork starts in milliseconds, but would copy any lock that another thread holds.
    context = multiprocessing.get_context(
        "fork" if sys.platform == "linux" and threading.active_count() == 1 else "spawn"
    )
    child_end, parent_end = context.Pipe(duplex=False)
    pool = futures.ProcessPoolExecutor(workers, context, _start_child, (function, child_end, parent_end))
    try:
        yield from map_in_pool(pool, _call, items, ahead=2 * workers)
        pool.shutdown()
    except BrokenProcessPool:
        raise WorkerError("A worker process died, perhaps for lack of memory. Run again with fewer workers.") from None
    finally:
        parent_end.close()
        pool.shutdown()
        child_end.close()


def map_in_pool(
    pool: futures.Executor, function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    """Yield results as they finish. Unlike `pool.map`, this holds only `ahead` items at a time."""
    rest = iter(items)
    running: set[futures.Future[R]] = set()
    while running := running | {pool.submit(function, item) for item in itertools.islice(rest, ahead - len(running))}:
        done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
        yield from (future.result() for future in done)


def _start_child(function: Callable[[Any], Any], child_end: Connection, parent_end: Connection) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    parent_end.close()

    def exit_with_parent() -> None:
        child_end.poll(None)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _call(item: Any) -> Any:
    return _function(item)
