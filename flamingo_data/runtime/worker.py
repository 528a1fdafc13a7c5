"""What runs in the child processes, so that none of it competes with the trainer for the GIL.

The coordinator runs the stages. With more than one process of workers, it sends their jobs to those.
"""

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
from typing import Any, Callable

import torch

from flamingo_data.errors import FlamingoDataError, WorkerError
from flamingo_data.media import buffers
from flamingo_data.runtime.channel import Channel, Unpicklable
from flamingo_data.runtime.heap import Heap
from flamingo_data.runtime.logs import LogPipe
from flamingo_data.runtime.memory import Segment, SharedMemory
from flamingo_data.runtime.pool import Pool
from flamingo_data.stores.retries import answered_stores
from flamingo_data.stream.pipeline import StreamSpec, produce
from flamingo_data.stream.spec import LoaderSpec

#: Each worker thread has one job running and one waiting, so that it never waits for the coordinator.
CHANNELS_PER_WORKER = 2
_SECONDS_BETWEEN_LOOKS_AT_THE_TRAINER = 0.5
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
    """Unless the process was forked, its stream waits pickled in shared memory."""
    _settle_in(handled_signals)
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
            channels[0].send(_reportable(error))
            while True:  # Leaving now could discard what has not been read yet.
                channels[0].receive()
    finally:
        _leave()


def coordinate(stream: StreamSpec, channels: Sequence[Channel]) -> None:
    """Send a batch on the first channel for each message that comes back on it."""
    trainer, *workers = channels
    for output in produce(stream, Pool(stream.spec, workers)):
        trainer.receive()
        trainer.send(output)


def work(stream: StreamSpec, channels: Sequence[Channel]) -> None:
    running = threading.Semaphore(len(channels) // CHANNELS_PER_WORKER)
    for channel in channels[1:]:
        threading.Thread(target=_serve, args=(stream.spec, channel, running), daemon=True).start()
    _serve(stream.spec, channels[0], running)


def _serve(spec: LoaderSpec, channel: Channel, running: threading.Semaphore) -> None:
    def answer(job: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            with running:
                result = job(spec, *arguments)
            channel.send(result)
        except BaseException as error:
            channel.send(error if isinstance(error, Unpicklable) else _reportable(error))

    with suppress(OSError, EOFError):  # The coordinator is gone.
        while True:
            answer(*channel.receive())


def _reportable(error: BaseException) -> FlamingoDataError:
    if isinstance(error, FlamingoDataError):
        return error
    hint = "Set workers to 0 to debug it in this process."
    failure = WorkerError(f"The worker process failed: {type(error).__name__}: {error}. {hint}")
    failure.__cause__ = error
    return failure


def _settle_in(handled_signals: list[int]) -> None:
    # Terminals and schedulers signal the whole group. The trainer decides what that means, and may still want batches.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, *handled_signals):
        signal.signal(number, signal.SIG_DFL if number == signal.SIGCHLD else signal.SIG_IGN)
    gc.freeze()  # A collection would touch, and so copy, every page inherited from the trainer.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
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
