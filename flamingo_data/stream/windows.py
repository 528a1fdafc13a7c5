"""Cuts slices of shards into shuffled windows of records, ahead of need and within a budget of bytes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from flamingo_data.errors import ShardError, StateError
from flamingo_data.limits import Limits
from flamingo_data.order.slices import Order, ShardSlice
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.stage import Workers

# The next window fills as the current one empties, a piece at a time. Together they may hold two pieces more than one.
_PIECES_PER_WINDOW = 16


class Window(NamedTuple):
    records: deque[Record]
    #: The offset of the next window; None if this one ends its slice.
    following: int | None
    fault: ShardError | None
    retries: int


class Scan:
    """One slice on its way from the store. `ReadAhead` has one thread at a time advance it."""

    def __init__(self, part: ShardSlice, steps: Generator[Window | int, None, None]) -> None:
        self.part, self.steps = part, steps
        self.window: Window | BaseException | None = None
        self.is_busy = self.is_done = False
        #: Whether a reader has used up its last window, and so will wait for this one.
        self.is_needed = False


class ReadAhead:
    def __init__(self, shards: Source, order: Order, limits: Limits, workers: Workers) -> None:
        self._shards, self._order, self._limits, self._workers = shards, order, limits, workers
        self._piece_bytes = max(1, order.window_bytes // _PIECES_PER_WINDOW)
        self._most_bytes = order.window_bytes + 2 * self._piece_bytes
        self._changed, self._cancelled = threading.Condition(), threading.Event()
        #: In the order of need.
        self._scans: list[Scan] = []
        self._held_bytes = self._freed_bytes = 0

    def start(self, part: ShardSlice, offset: int = 0, taken: int = 0) -> Scan:
        """Read from the window at `offset` on, less the samples already taken from it."""
        scan = Scan(part, self._steps(part, offset, taken))
        with self._changed:
            self._scans.append(scan)
            self._schedule()
        return scan

    def take(self, scan: Scan, wait: bool) -> Window | None:
        with self._changed:
            if not scan.is_needed:
                scan.is_needed = True
                self._schedule()
            if wait:
                self._changed.wait_for(lambda: scan.window)
            window = scan.window
            if isinstance(window, BaseException) and wait:
                raise window
            if not isinstance(window, Window):
                return None
            scan.window, scan.is_needed = None, False
            if scan.is_done:
                self._scans.remove(scan)
            self._schedule()
            return window

    def free(self, size: int) -> None:
        """A record of this size has been handed on."""
        self._freed_bytes += size
        if self._freed_bytes >= self._piece_bytes:
            with self._changed:
                self._held_bytes, self._freed_bytes = self._held_bytes - self._freed_bytes, 0
                self._schedule()

    def close(self) -> None:
        with self._changed:
            self._cancelled.set()
            idle, self._scans = [scan for scan in self._scans if not scan.is_busy], []
        for scan in idle:
            scan.steps.close()

    def _schedule(self) -> None:
        for scan in self._scans:
            has_room = self._held_bytes + self._piece_bytes <= self._most_bytes
            if not (scan.is_busy or scan.window) and (scan.is_needed or has_room):
                scan.is_busy, self._held_bytes = True, self._held_bytes + self._piece_bytes
                self._workers.read(self._advance, scan)
            if not scan.is_done:
                break

    def _advance(self, scan: Scan) -> None:
        size = 0
        window: Window | BaseException | None = None
        try:
            while not (window or size >= self._piece_bytes or self._cancelled.is_set()):
                if isinstance(step := next(scan.steps), Window):
                    window = step
                else:
                    size += step
        except BaseException as error:
            window = error
        with self._changed:
            scan.window, scan.is_busy = window, False
            scan.is_done = isinstance(window, Window) and window.following is None
            self._held_bytes += size - self._piece_bytes
            self._schedule()
            self._changed.notify_all()
            is_orphan = self._cancelled.is_set()
        if is_orphan:
            scan.steps.close()

    def _steps(self, part: ShardSlice, offset: int, taken: int) -> Generator[Window | int, None, None]:
        """Yield the windows and, on the way to each, changes in the bytes held."""
        order, reading = self._order, ReadContext(self._limits, cancelled=self._cancelled)
        records: list[Record] = []
        size, fault = 0, None

        def finish(following: int | None) -> Generator[Window | int, None, None]:
            if taken > len(records) and not fault:
                raise StateError(
                    f"Cannot resume: shard {self._shards.label(part.shard)} has fewer samples than when the state was "
                    "saved. Restore the shard, or start without the state."
                )
            shuffled: Sequence[int] = order.shuffle(part, offset, len(records))
            yield -sum(records[index].size for index in shuffled[:taken])
            window = Window(deque(records[index] for index in shuffled[taken:]), following, fault, reading.retries)
            records.clear()
            reading.retries = 0
            yield window

        try:
            with closing(self._shards.read(part.shard, offset, reading)) as shard:
                # A later window starts at a record of its own stripe, so the cursor need not count records.
                for record in islice(shard, 0 if offset else part.stripe, None, part.stripes):
                    if records and (len(records) == order.window_samples or size + record.size > order.window_bytes):
                        yield from finish(record.offset)
                        offset, taken, size = record.offset, 0, 0
                    records.append(record)
                    size += record.size
                    yield record.size
        except ShardError as error:
            fault = ShardError(*error.args)  # Without the frames, which hold buffers.
        yield from finish(None)
