"""The trainer's end of the pipeline: run inline, or received from the worker process."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.reduction import send_handle
from typing import Any

import torch

from flamingo_data.errors import WorkerError
from flamingo_data.media.buffers import BufferPool
from flamingo_data.runtime.transport import Slot, finish
from flamingo_data.runtime.worker import SLOTS, Failure, Order, work
from flamingo_data.stream.batches import Delivery, produce

_SECONDS_TO_EXIT = 5
_SECONDS_OF_COURTESY = 0.002


class InlineProducer:
    def __init__(self, order: Order, buffers: BufferPool) -> None:
        self._deliveries, self._buffers = produce(*order), buffers

    def next(self) -> Delivery:
        delivery = next(self._deliveries)
        return delivery._replace(batch=finish(delivery.batch, self._buffers))

    def close(self) -> None:
        self._deliveries.close()


class WorkerTraceback(Exception):
    """Shows where in the worker process an error began."""


class ProcessProducer:
    """Starts the worker process. A thread finishes its batches, one ahead of the trainer."""

    def __init__(self, order: Order, buffers: BufferPool, start_method: str | None) -> None:
        # Asking for the default context would fix it for the whole program.
        method = start_method or multiprocessing.get_start_method(allow_none=True)
        self._method = method or multiprocessing.get_all_start_methods()[0]
        context: Any = multiprocessing.get_context(self._method)
        # As an argument, a large order would block `start` for ever if a spawned child died before reading it.
        self._unsent = None if self._method == "fork" else self._pickled(order)
        self._connection, theirs = context.Pipe()
        handled = [int(number) for number in signal.valid_signals() if callable(signal.getsignal(number))]
        arguments = theirs, None if self._unsent else order, handled
        self._process = context.Process(target=work, args=arguments, name="flamingo_data", daemon=True)
        with theirs:
            self._start()
        self._ready: queue.SimpleQueue[Delivery | BaseException] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._wanted.put(True)
        self._is_ahead = False
        device = torch.cuda.current_device() if buffers.pinned else None
        self._thread = threading.Thread(
            target=self._receive, args=(buffers, device), name="flamingo_data.receiver", daemon=True
        )
        self._thread.start()

    def _pickled(self, order: Order) -> bytes:
        try:
            return pickle.dumps(order)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise WorkerError(
                f"The task or image processor cannot be sent to a worker process started by {self._method}: {error}. "
                "Define it at the top level of a module, or use the start method 'fork', or 0 workers."
            ) from error

    def _start(self) -> None:
        try:
            # The pool is all the parallelism there is, and the tokenizer's own threads would not survive a fork.
            with _environment("TOKENIZERS_PARALLELISM", "false"):
                self._process.start()
        except OSError as error:
            raise WorkerError(f"The worker process cannot start: {error}.{self._guard_hint()}") from error

    def next(self) -> Delivery:
        self._is_ahead = not self._ready.empty()
        delivery = self._ready.get()
        if isinstance(delivery, BaseException):
            raise delivery
        self._wanted.put(True)
        return delivery

    def close(self) -> None:
        self._wanted.put(False)
        self._process.kill()  # It holds nothing to save, and its pipe commands end with it.
        if threading.current_thread() is not self._thread:  # The garbage collector can call this from any thread.
            self._thread.join(_SECONDS_TO_EXIT)
        self._process.join(_SECONDS_TO_EXIT)

    def _receive(self, buffers: BufferPool, device: int | None) -> None:
        slots: deque[Slot] = deque()
        try:
            if device is not None:
                torch.cuda.set_device(device)  # Pinning would otherwise open a context on device 0.
            slots += (Slot.create() for _ in range(SLOTS))
            with suppress(OSError, RuntimeError):  # A dead worker is reported when its first batch fails to come.
                for slot in slots:
                    send_handle(self._connection, slot.descriptor, self._process.pid)
                if self._unsent:
                    self._connection.send_bytes(self._unsent)
            self._unsent = None
            while self._wanted.get():
                if self._is_ahead:  # Let the trainer leave `next()` and drop its last batch before taking the GIL.
                    time.sleep(_SECONDS_OF_COURTESY)
                self._ready.put(self._unpack(slots[0], buffers))
                slots.rotate(-1)
        except BaseException as error:
            self._ready.put(error)
        finally:
            self._connection.close()
            for slot in slots:
                slot.close()

    def _unpack(self, slot: Slot, buffers: BufferPool) -> Delivery:
        try:
            while not self._connection.poll(1):
                if not self._process.is_alive():  # A process that it forked may hold the connection open.
                    raise EOFError
            message = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(message, Failure):
            raise message.error from (WorkerTraceback(f"\n{message.traceback}") if message.traceback else None)
        batch = slot.load(message.delivery.batch, message.size, buffers)
        with suppress(OSError):
            self._connection.send_bytes(b"free")
        return message.delivery._replace(batch=batch)

    def _death(self) -> WorkerError:
        self._process.join(_SECONDS_TO_EXIT)
        status = self._process.exitcode or 0
        if status == -signal.SIGKILL:
            cause = "was killed by SIGKILL, often a sign of too little memory. Lower the batch size or window_bytes."
        elif status < 0:
            cause = f"was killed by signal {-status} ({signal.strsignal(-status)})."
        else:
            cause = f"exited with status {status}; its own message is above.{self._guard_hint()}"
        return WorkerError(f"The loader's worker process {cause} Iterating again continues after the last batch.")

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
