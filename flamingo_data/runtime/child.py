"""The start of every child process, coordinator or worker: signals, logs, memory, and exit with the trainer."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Callable

import torch

from flamingo_data.errors import FlamingoDataError, WorkerError
from flamingo_data.media import buffers
from flamingo_data.runtime.channel import Channel
from flamingo_data.runtime.heap import Heap
from flamingo_data.runtime.logs import LogPipe
from flamingo_data.runtime.memory import Segment, SharedMemory
from flamingo_data.stores.retries import answered_stores
from flamingo_data.stream.pipeline import StreamSpec

_POLL_SECONDS = 0.5
# Windows of records live long, and at the default of 700 the collector walks them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000

Role = Callable[[StreamSpec, Sequence[Channel]], None]


def run_child(
    role: Role,
    stream: StreamSpec | tuple[Segment, int],
    connections: Sequence[Connection],
    memory: SharedMemory,
    handled_signals: list[int],
    logs: LogPipe,
    stores: set[Hashable],
) -> None:
    """The entry point of a child process: set it up, run `role`, and send back any error.

    A forked child gets `stream` itself. Any other gets the segment and offset of its pickle in shared memory.
    """
    _set_up_process(handled_signals)
    logs.take_over()
    buffers.allocate = memory.allocate
    answered_stores.update(stores)
    channels = [Channel(connection, memory) for connection in connections]
    try:
        if not isinstance(stream, StreamSpec):
            segment, offset = stream
            stream = pickle.loads(memory.view(segment)[offset:].data)
        role(stream, channels)
    except BaseException as error:
        with suppress(OSError, EOFError):  # Then the trainer is gone.
            channels[0].send(reportable(error))
            while True:  # Leaving now could discard what has not been read yet.
                channels[0].receive()
    finally:
        _exit()


def reportable(error: BaseException) -> FlamingoDataError:
    """The error as one that can be pickled and shown to the user."""
    if isinstance(error, FlamingoDataError):
        return error
    hint = "Set workers to 0 to debug it in this process."
    failure = WorkerError(f"The worker process failed: {type(error).__name__}: {error}. {hint}")
    failure.__cause__ = error
    return failure


def _set_up_process(handled_signals: list[int]) -> None:
    # Terminals and schedulers signal the whole group. The trainer decides what that means, and may still want batches.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, *handled_signals):
        signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else signal.SIG_IGN)
    gc.freeze()  # A collection would touch, and so copy, every page inherited from the trainer.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    torch.set_num_threads(1)
    with suppress(AttributeError, OSError):  # Only Linux has it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            # Otherwise a thread that wakes takes the core from one that holds the GIL, only to wait for that lock.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    threading.Thread(target=_watch_trainer, args=(os.getppid(), Heap()), daemon=True).start()


def _watch_trainer(parent_pid: int, heap: Heap) -> None:
    """Exit when the trainer does, and until then trim the heap."""
    trainer = multiprocessing.parent_process()
    assert trainer
    # The trainer's other children may hold its end of the sentinel open, so the process number is watched too.
    while trainer.is_alive() and os.getppid() == parent_pid:
        trainer.join(_POLL_SECONDS)
        heap.trim_if_grown()
    _exit()


def _exit() -> None:
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(0)
