"""The trainer's end of the stream: run inline, or received from the child processes."""

from __future__ import annotations

import queue
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

import torch

from flamingo_data.media.buffers import BufferPool
from flamingo_data.runtime.channel import Channel
from flamingo_data.runtime.children import SECONDS_TO_EXIT, Children
from flamingo_data.runtime.cursors import MovedCursors
from flamingo_data.runtime.memory import SharedMemory
from flamingo_data.runtime.pool import Pool
from flamingo_data.runtime.tensors import finish
from flamingo_data.stores.local import close_files
from flamingo_data.stream.pipeline import PositionedBatch, StreamSpec, produce

_BATCHES_SENT_AHEAD = 2
_YIELD_SECONDS = 0.002
# Normalising an image takes about a twelfth of the time that decoding it does.
_WORKERS_PER_RECEIVER = 6


class InlineProducer:
    """Makes each batch in the trainer's process, when it is asked for."""

    def __init__(self, stream: StreamSpec, pinned: bool) -> None:
        self._pool, self._buffers = Pool(stream.spec), BufferPool(pinned)
        self._outputs = produce(stream, self._pool)

    def next(self) -> PositionedBatch:
        return _finished(next(self._outputs), self._buffers)

    def close(self) -> None:
        self._outputs.close()
        self._pool.close()
        close_files()


class ProcessProducer:
    """Receives batches from the coordinator. Each of its threads finishes one batch ahead of the trainer."""

    def __init__(self, stream: StreamSpec, pinned: bool, start_method: str | None) -> None:
        self._memory = SharedMemory()
        try:
            self._children = Children(stream, self._memory, start_method)
        except BaseException:
            self._memory.close()
            raise
        self._channel, self._receiving = Channel(self._children.connection, self._memory), threading.Lock()
        self._ready: queue.SimpleQueue[Future[PositionedBatch]] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_ahead, self._cursors = False, MovedCursors()
        device = torch.cuda.current_device() if pinned else None
        self._threads = [
            threading.Thread(target=self._receive, args=(device,), name="flamingo_data.receiver", daemon=True)
            for _ in range(-(-stream.spec.workers // _WORKERS_PER_RECEIVER))
        ]
        for _ in range(_BATCHES_SENT_AHEAD + len(self._threads)):
            self._ask()
        for thread in self._threads:
            self._wanted.put(True)
            thread.start()

    def next(self) -> PositionedBatch:
        self._is_ahead = not self._ready.empty()
        future = self._ready.get()
        self._is_ahead &= future.done()
        output = future.result()
        self._wanted.put(True)
        return output

    def close(self) -> None:
        for _ in self._threads:
            self._wanted.put(False)
        self._children.end()
        for thread in self._threads:
            if thread is not threading.current_thread():  # The garbage collector can call this from any thread.
                thread.join(SECONDS_TO_EXIT)
        self._channel.connection.close()
        self._memory.close()

    def _receive(self, device: int | None) -> None:
        buffers = BufferPool(pinned=device is not None)
        while self._wanted.get():
            if self._is_ahead:  # Let the trainer leave `next()` and drop its last batch before taking the GIL.
                time.sleep(_YIELD_SECONDS)
            self._finish_next(buffers, device)
            self._ask()

    def _finish_next(self, buffers: BufferPool, device: int | None) -> None:
        future: Future[PositionedBatch] = Future()
        try:
            with self._receiving:
                self._ready.put(future)
                output = self._message()
            if device is not None:
                torch.cuda.set_device(device)  # Pinning would otherwise open a context on device 0.
            future.set_result(_finished(output, buffers))
        except BaseException as error:
            future.set_exception(error)

    def _message(self) -> PositionedBatch:
        try:
            while not self._channel.connection.poll(0.5):
                if not self._children.are_alive():  # A process that one of them forked may hold the connection open.
                    raise EOFError
            message = self._channel.receive()
        except (EOFError, OSError):
            raise self._children.cause_of_death() from None
        if isinstance(message, Exception):
            raise message
        return self._cursors.restore(message)

    def _ask(self) -> None:
        with suppress(OSError):  # A dead process is reported when its next batch fails to come.
            self._channel.send(None)


def _finished(output: PositionedBatch, buffers: BufferPool) -> PositionedBatch:
    filler = output.filler_batch and output.filler_batch._replace(batch=finish(output.filler_batch.batch, buffers))
    return output._replace(batch=finish(output.batch, buffers), filler_batch=filler)
