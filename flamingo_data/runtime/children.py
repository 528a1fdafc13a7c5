"""Starts a loader's child processes, notices their death, and ends them."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from flamingo_data.errors import WorkerError
from flamingo_data.runtime.child import Role, run_child
from flamingo_data.runtime.coordinator import coordinate
from flamingo_data.runtime.logs import LogPipe
from flamingo_data.runtime.memory import SharedMemory
from flamingo_data.runtime.worker import CHANNELS_PER_WORKER, work
from flamingo_data.stores.retries import answered_stores
from flamingo_data.stream.pipeline import StreamSpec

SECONDS_TO_EXIT = 5


class Children:
    """The coordinator and, with `processes` above 1, the worker processes of one stream."""

    def __init__(self, stream: StreamSpec, memory: SharedMemory, start_method: str | None) -> None:
        # Asking for the default context would fix it for the whole program.
        method = start_method or multiprocessing.get_start_method(allow_none=True)
        self._method = method or multiprocessing.get_all_start_methods()[0]
        self._context: Any = multiprocessing.get_context(self._method)
        self._memory, self._processes = memory, list[Any]()
        self._stream = stream if self._method == "fork" else self._pickled(stream)
        workers, processes = stream.spec.workers, stream.spec.processes
        with ExitStack() as handed_over, ExitStack() as on_failure:
            on_failure.callback(self.end)
            self._logs, relay = LogPipe.open()
            handed_over.callback(relay.start)
            handed_over.enter_context(self._logs.connection)
            ends = []
            for index in range(processes if processes > 1 else 0):
                threads = len(range(index, workers, processes))
                near, far = zip(*(self._context.Pipe() for _ in range(CHANNELS_PER_WORKER * threads)))
                ends.append(list(map(handed_over.enter_context, near)))
                self._start(work, far)
            #: To the coordinator.
            self.connection, theirs = self._context.Pipe()
            self._start(coordinate, [theirs, *filter(None, chain(*zip_longest(*ends)))])
            on_failure.pop_all()

    def are_alive(self) -> bool:
        return all(process.is_alive() for process in self._processes)

    def end(self) -> None:
        for process in self._processes:
            process.kill()  # It holds nothing to save, and its pipe commands end with it.
        for process in self._processes:
            process.join(SECONDS_TO_EXIT)

    def cause_of_death(self) -> WorkerError:
        """The error to raise after a child has died, with the likely reason."""
        coordinator = self._processes[-1]
        if self.are_alive():
            coordinator.join(SECONDS_TO_EXIT)
        status = next(filter(None, (process.exitcode for process in self._processes)), 0)
        if status == -signal.SIGKILL:
            cause = "was killed by SIGKILL, often a sign of too little memory. Lower the batch size or window_bytes."
        elif status < 0:
            cause = f"was killed by signal {-status} ({signal.strsignal(-status)})."
        else:
            cause = f"exited with status {status}; its own message is above.{self._guard_hint()}"
        return WorkerError(f"The loader's worker process {cause} Iterating again continues after the last batch.")

    def _pickled(self, stream: StreamSpec) -> Any:
        """Put the pickled stream in shared memory, and return its place.

        As a process argument, a large one would block `start` for ever if a spawned child died before reading it.
        """
        try:
            pickled = np.frombuffer(pickle.dumps(stream), np.uint8)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise WorkerError(
                f"The task or image processor cannot be sent to a worker process started by {self._method}: {error}. "
                "Define it at the top level of a module, or use the start method 'fork', or 0 workers."
            ) from error
        self._shared = self._memory.allocate(len(pickled))
        self._shared[:] = pickled
        return self._memory.find(self._shared)

    def _start(self, role: Role, connections: Any) -> None:
        handled = [int(number) for number in signal.valid_signals() if callable(signal.getsignal(number))]
        arguments = role, self._stream, connections, self._memory, handled, self._logs, set(answered_stores)
        process = self._context.Process(target=run_child, args=arguments, name="flamingo_data", daemon=True)
        try:
            # The pool is all the parallelism there is, and the tokenizer's own threads would not survive a fork.
            with _environment("TOKENIZERS_PARALLELISM", "false"):
                process.start()
        except OSError as error:
            raise WorkerError(f"The worker process cannot start: {error}.{self._guard_hint()}") from error
        finally:
            for connection in connections:
                connection.close()
        self._processes.append(process)

    def _guard_hint(self) -> str:
        guard = f" With the start method {self._method}, a script's work belongs under if __name__ == '__main__'."
        return "" if self._method == "fork" else guard


@contextmanager
def _environment(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
