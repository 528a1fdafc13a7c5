"""The worker process. It runs the pipeline, so that the pipeline never competes with the trainer for the GIL."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NamedTuple

import torch

from flamingo_data.errors import FlamingoDataError, WorkerError
from flamingo_data.order.layout import Layout
from flamingo_data.runtime.heap import Heap
from flamingo_data.runtime.transport import Slot
from flamingo_data.state.positions import Position
from flamingo_data.stream.batches import Delivery, produce
from flamingo_data.stream.spec import LoaderSpec

Order = tuple[LoaderSpec, Layout, Position, int]  # What `produce` takes.

SLOTS = 3
_SECONDS_BETWEEN_LOOKS_AT_THE_TRAINER = 0.5


class Parcel(NamedTuple):
    """A delivery whose arrays are in the next slot."""

    delivery: Delivery
    size: int


class Failure(NamedTuple):
    error: FlamingoDataError
    #: Of the exception behind `error`, if there is one.
    traceback: str


def work(connection: Connection, order: Order | None, handled_signals: list[int]) -> None:
    """Fill the slots in turn. The trainer sends them, then `order` if it is None, then a message for each emptied."""
    _settle_in(handled_signals)
    try:
        slots = deque(Slot(recv_handle(connection)) for _ in range(SLOTS))
        for count, delivery in enumerate(produce(*(order or pickle.loads(connection.recv_bytes())))):
            if count >= SLOTS:
                connection.recv_bytes()
            outline, size = slots[0].store(delivery.batch)
            slots.rotate(-1)
            connection.send_bytes(pickle.dumps(Parcel(delivery._replace(batch=outline), size)))
    except BaseException as error:
        with suppress(OSError, EOFError):  # Then the trainer is gone.
            connection.send_bytes(pickle.dumps(_failure(error)))
            while True:  # Leaving now could discard what the trainer has not read yet.
                connection.recv_bytes()
    finally:
        _leave()


def _failure(error: BaseException) -> Failure:
    if isinstance(error, FlamingoDataError):
        return Failure(error, _format(error.__cause__) if error.__cause__ else "")
    hint = "Set workers to 0 to debug it in this process."
    return Failure(WorkerError(f"The worker process failed: {type(error).__name__}: {error}. {hint}"), _format(error))


def _format(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def _settle_in(handled_signals: list[int]) -> None:
    # Terminals and schedulers signal the whole group. The trainer decides what that means, and may still want batches.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, *handled_signals):
        signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else signal.SIG_IGN)
    gc.freeze()  # A collection would touch, and so copy, every page inherited from the trainer.
    torch.set_num_threads(1)
    threading.Thread(target=_keep_watch, args=(os.getppid(), Heap()), daemon=True).start()


def _keep_watch(parent_pid: int, heap: Heap) -> None:
    """Leave with the trainer, and until then keep the heap small."""
    trainer = multiprocessing.parent_process()
    assert trainer
    # The trainer's other children may hold its end of the sentinel open, so the process number is watched too.
    while trainer.is_alive() and os.getppid() == parent_pid:
        trainer.join(_SECONDS_BETWEEN_LOOKS_AT_THE_TRAINER)
        heap.trim_if_grown()
    _leave()


def _leave() -> None:
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(0)
