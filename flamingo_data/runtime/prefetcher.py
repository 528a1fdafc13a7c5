"""Keeps a producer of batches running ahead of the trainer."""

from __future__ import annotations

import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from itertools import count
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import get_worker_info

from flamingo_data.runtime.producers import InlineProducer, ProcessProducer
from flamingo_data.stream.pipeline import PositionedBatch, StreamSpec


class Prefetcher:
    """Starts a producer when a batch is asked for, and reuses it while the loader moves forward.

    For any other position it starts a new one, so no stale batch has to be discarded.
    """

    def __init__(self, pinned: bool, start_method: str | None) -> None:
        self._pinned, self._start_method = pinned, start_method
        self._producer: InlineProducer | ProcessProducer | None = None
        self._place: object = None
        self._stop: Any = None
        self._peeked: deque[PositionedBatch] = deque()

    def next(self, stream: StreamSpec) -> PositionedBatch:
        """Return the first batch of `stream`."""
        producer = self._producer_of(stream)
        return self._peeked.popleft() if self._peeked else producer.next()

    def peek(self, stream: StreamSpec) -> Iterator[PositionedBatch]:
        """Yield the batches of `stream`, and keep them for `next`."""
        producer = self._producer_of(stream)
        self.set_next_stream(stream)
        for index in count():
            if index == len(self._peeked):
                self._peeked.append(producer.next())
            yield self._peeked[index]

    def _producer_of(self, stream: StreamSpec) -> InlineProducer | ProcessProducer:
        if self._producer is None or self._place != (os.getpid(), stream):  # A fork loses a producer's threads.
            self.close()
            pinned = self._pinned and _may_pin()
            # A daemonic process, such as a DataLoader's worker, may have no children.
            if stream.spec.workers and not multiprocessing.current_process().daemon:
                self._producer = ProcessProducer(stream, pinned, self._start_method)
            else:
                self._producer = InlineProducer(stream, pinned)
            # Unlike weakref's, this finalizer does nothing in a forked child, and runs before children are joined.
            self._stop = Finalize(self, self._producer.close, exitpriority=10)
        return self._producer

    def set_next_stream(self, stream: StreamSpec | None) -> None:
        """Record where the producer's next batch starts. If `next` asks for another stream, the producer restarts."""
        self._place = os.getpid(), stream

    def close(self) -> None:
        if self._producer:
            self._stop()
        self._producer = None
        self._peeked.clear()


def _may_pin() -> bool:
    """Whether pinning works here. CUDA does not survive a fork, and a DataLoader's worker sends unpinned copies."""
    return get_worker_info() is None and not torch.cuda._is_in_bad_fork()
