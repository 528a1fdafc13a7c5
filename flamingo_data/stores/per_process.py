"""Clients, pools and locks, which a forked process must not share with its parent."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable
from typing import Callable, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Makes one value for each key in each process."""

    def __init__(self) -> None:
        self._values: dict[Hashable, T] = {}
        self._inherited: list[dict[Hashable, T]] = []
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._reset_after_fork)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (value := self._values.get(key)) is not None:
            return value
        with self._lock:
            if key not in self._values:
                self._values[key] = make()
            return self._values[key]

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)

    def _reset_after_fork(self) -> None:
        self._inherited.append(self._values)  # Their finalizers would close the parent's connections.
        self._values, self._lock = {}, threading.RLock()
