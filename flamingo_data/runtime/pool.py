"""Runs the stages' jobs on threads of this process, or in worker processes."""

from __future__ import annotations

import queue
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, TypeVar

from flamingo_data.runtime.channel import Channel, Unpicklable
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stats import logger

T = TypeVar("T")

_READERS = 16


class _Future:
    """A job and its result. It runs less Python under the GIL than `concurrent.futures.Future`."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._outcome: Any = work
        self._has_failed, self._pending = False, threading.Lock()
        self._pending.acquire()

    def run(self) -> None:
        try:
            self._outcome = self._outcome()
        except BaseException as error:
            self._outcome, self._has_failed = error, True
        self._pending.release()

    def result(self) -> Any:
        with self._pending:
            if self._has_failed:
                raise self._outcome
            return self._outcome


class _Threads:
    """A thread pool whose threads, unlike an executor's, never delay the program's exit."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name, self._started = most, name, 0
        self._jobs: queue.SimpleQueue[_Future | None] = queue.SimpleQueue()
        self._idle, self._counting = 0, threading.Lock()

    def submit(self, work: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        self._jobs.put(job := _Future(partial(work, *arguments)))
        with self._counting:
            self._idle -= 1
            if self._idle < 0 and self._started < self._most:
                self._started, self._idle = self._started + 1, self._idle + 1
                threading.Thread(target=self._serve, name=f"flamingo_data.{self._name}", daemon=True).start()
        return job.result

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job.run()
            del job  # Its result may be large.
            with self._counting:
                self._idle += 1
        self._jobs.put(None)


class Pool:
    """The `Workers` of a stream. Given channels to worker processes, its threads only forward jobs and wait."""

    def __init__(self, spec: LoaderSpec, channels: Sequence[Channel] = ()) -> None:
        self.count, self._spec, self._is_remote = spec.workers, spec, bool(channels)
        self._workers, self._readers = _Threads(len(channels) or spec.workers, "worker"), _Threads(_READERS, "reader")
        self._idle: queue.SimpleQueue[Channel] = queue.SimpleQueue()
        for channel in channels:
            self._idle.put(channel)

    def submit(self, job: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        if not self.count:  # The work is done when it is waited for, so none is done ahead.
            return partial(job, self._spec, *arguments)
        return self._workers.submit(self.run, job, *arguments)

    def read(self, job: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        return self._readers.submit(job, *arguments)

    def close(self) -> None:
        self._workers.close()
        self._readers.close()

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        if self._is_remote:
            channel = self._idle.get()
            try:
                channel.send((job, arguments))
                result = channel.receive()
            except Unpicklable as error:
                result = error
            except (EOFError, OSError):
                threading.Event().wait()  # The trainer sees which process has died, and says so.
            finally:
                self._idle.put(channel)
            if not isinstance(result, Exception):
                return result
            if not isinstance(result, Unpicklable):
                raise result
            if self._is_remote:
                self._is_remote = False
                logger.warning("Examples cannot be pickled (%s), so all workers run in one process.", result)
        return job(self._spec, *arguments)
