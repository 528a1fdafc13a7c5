"""Puts a time limit on calls that have none, as fsspec has no common way to set one."""

from __future__ import annotations

import queue
import threading
from concurrent import futures
from typing import Any, Callable, TypeVar

from flamingo_data.stores.errors import TransientError
from flamingo_data.stores.per_process import PerProcess

T = TypeVar("T")

_IDLE_SECONDS = 5


class _CallThreads:
    """Reusable daemon threads. Unlike an executor's, one that hangs does not keep the program from exiting."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, call: Callable[[], T]) -> futures.Future[T]:
        result: futures.Future[T] = futures.Future()
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="flamingo_data.store", daemon=True).start()
        self._calls.put((call, result))
        return result

    def _serve(self) -> None:
        while True:
            try:
                self._run(*self._calls.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    def _run(self, call: Callable[[], T], result: futures.Future[T]) -> None:
        try:
            value = call()
        except Exception as error:
            self._idle.release()
            result.set_exception(error)
        else:
            self._idle.release()
            result.set_result(value)


_threads = PerProcess[_CallThreads]()


def call_with_timeout(seconds: float, call: Callable[[], T]) -> T:
    """Return `call()`, or raise `TransientError` after `seconds`. A call that is late keeps running on its thread."""
    result = _threads.get(None, _CallThreads).submit(call)
    if not futures.wait([result], seconds).done:
        raise TransientError(f"no answer for {seconds:g} s")
    return result.result()
