"""The workers. Jobs hold no state and their results are used in order, so the pool's width changes no batch."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Callable, TypeVar

T = TypeVar("T")


class Pool:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._executor = ThreadPoolExecutor(workers, "flamingo_data.worker") if workers else None

    def submit(self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Return a function that waits for the result. With no workers it does the work, so none is done ahead."""
        return self._executor.submit(function, *arguments).result if self._executor else partial(function, *arguments)

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)
