"""What every loader is underneath: epochs, state and statistics around a producer of batches."""

from __future__ import annotations

import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.util import Finalize
from typing import Any

import torch

from flamingo_data import checks
from flamingo_data.media.buffers import BufferPool
from flamingo_data.order.layout import Layout
from flamingo_data.runtime.producers import InlineProducer, ProcessProducer
from flamingo_data.state.codec import State, StateCodec
from flamingo_data.state.epochs import Epochs, Progress
from flamingo_data.state.folder import StateDir
from flamingo_data.state.positions import Position
from flamingo_data.stream.batches import Delivery
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stats import Statistics, logger


class Engine:
    def __init__(
        self,
        spec: LoaderSpec,
        *,
        batch_size: int,
        rank: int,
        world_size: int,
        lanes: int | None = None,
        epoch: int = 0,
        state_dir: StateDir | None = None,
        start_method: str | None = None,
        pin_memory: bool = True,
    ) -> None:
        lanes = None if lanes is None else checks.whole_number("lanes", lanes)
        rows = None if spec.bucketed else batch_size
        if start_method is not None:
            checks.choice("start_method", start_method, multiprocessing.get_all_start_methods())
        self.spec = spec
        self.layout = Layout.chosen(lanes if spec.training else world_size, rank, world_size, rows)
        self._state_dir, self._start_method = state_dir, start_method
        self._buffers = BufferPool(pinned=checks.flag("pin_memory", pin_memory) and torch.cuda.is_available())
        self._codec, self._statistics = StateCodec(spec, lanes), Statistics()
        self._epochs = Epochs(spec, Position.fresh(0, self.layout.own_lanes, len(spec.sources)))
        self._epochs.set(checks.whole_number("epoch", epoch, 0))
        self._has_warned = False
        self._producer: InlineProducer | ProcessProducer | None = None
        self._producer_at: object = None
        self._stop_producer: Any = None

    @property
    def progress(self) -> Progress:
        return self._epochs.progress

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch, or the next epoch if that one is over."""
        finished = False
        while not finished:
            batch, finished = self._next()
            if batch is not None:
                handed = [batch]
                del batch  # Holding on to it would keep its memory from the pool for one step longer.
                yield handed.pop()

    def set_epoch(self, epoch: int) -> None:
        epoch, before = checks.whole_number("epoch", epoch, 0), self.progress
        if self._state_dir and epoch == before.epoch + 1 and before.done and not before.finished:
            self._state_dir.save(self.state_dict(), self.layout)  # The epoch was cut short, and ends here.
        self._epochs.set(epoch)
        self._recover()

    def state_dict(self) -> dict[str, Any]:
        self._recover()
        return self._codec.encode(self.progress, self.layout)

    def load_state_dict(self, state: State | Sequence[State]) -> None:
        progress, self.layout = self._codec.decode(state, self.layout)
        self._epochs.restore(progress)

    def stats(self) -> dict[str, Any]:
        return self._statistics.as_dict()

    def close(self) -> None:
        if self._producer:
            self._stop_producer()
        self._producer = None
        self._buffers.clear()

    def _recover(self) -> None:
        """After a jump to an epoch, take up the stream from the state folder if there is one."""
        if self._epochs.jumped and self._state_dir:
            epoch = self.progress.epoch
            self.load_state_dict(self._state_dir.load(epoch - 1, self.layout))
            self._epochs.set(epoch)
            self._epochs.move_to(self.progress)  # The user loaded nothing, so the next `set_epoch` means what it says.

    def _next(self) -> tuple[Any, bool]:
        began = time.perf_counter()
        self._recover()
        if self._epochs.jumped and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The loader starts at epoch {self.progress.epoch} without a saved state. Its order is reproducible, "
                "but it is not the interrupted run's, so samples may repeat. To resume exactly, checkpoint "
                "state_dict() and call load_state_dict(), or set data_state_dir (state_dir in a config).",
                stacklevel=3,
            )
        self._epochs.move_to(self._epochs.upcoming())
        try:
            delivery = self._receive()
            batches = int(delivery.batch is not None)
            progress = self._epochs.advance(delivery.position, batches, delivery.ends_pass)
            if progress.finished and self._state_dir:
                self._state_dir.save(self._codec.encode(progress, self.layout), self.layout)
            self._epochs.move_to(progress)
            self._producer_at = self._next_stop()
        except BaseException:
            self.close()  # Iterating again starts a new producer after the last batch that was handed over.
            raise
        if not batches:
            logger.warning(
                "Rank %d has no usable sample in this pass: %s", self.layout.rank, dict(delivery.tally.skipped)
            )
        self._statistics.record(delivery.tally, batches, time.perf_counter() - began)
        return delivery.batch, progress.finished

    def _next_stop(self) -> object:
        """What a producer must agree on to give the next batch. After a fork, it has lost its threads."""
        upcoming = self._epochs.upcoming()
        return os.getpid(), self.layout, upcoming.position, None if self.spec.continues else upcoming.done

    def _receive(self) -> Delivery:
        if self._producer is None or self._producer_at != self._next_stop():
            self.close()
            order = self.spec, self.layout, self.progress.position, self.progress.done
            # A daemonic process, such as a DataLoader's worker, may have no children.
            if self.spec.workers and not multiprocessing.current_process().daemon:
                self._producer = ProcessProducer(order, self._buffers, self._start_method)
            else:
                self._producer = InlineProducer(order, self._buffers)
            # Unlike weakref's, this finalizer does nothing in a forked child, and runs before children are joined.
            self._stop_producer = Finalize(self, self._producer.close, exitpriority=10)
        return self._producer.next()
