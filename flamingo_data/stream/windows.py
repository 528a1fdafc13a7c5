"""Reads a lane's slices of one source in the background, before they are needed and within a budget of bytes."""

from __future__ import annotations

import threading
from collections.abc import Generator

from flamingo_data.order.passes import Order
from flamingo_data.order.slices import ShardSlice
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.slices import ShuffleWindow, read_windows
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stage import Workers

# The next windows fill as the current ones empty. Together they may hold this much more than the current ones did.
_MARGIN = 1 / 8
_PIECES_OF_A_STREAMED_WINDOW = 16


class Scan:
    """The reading of one slice. One thread at a time advances it, by a whole block or by a piece of a shard."""

    def __init__(self, part: ShardSlice, steps: Generator[ShuffleWindow | int, None, None]) -> None:
        self.part, self.steps = part, steps
        usual_bytes = part.window_bytes // 2 if part.parts else part.window_bytes
        self.piece_bytes = max(1, usual_bytes // (1 if part.parts else _PIECES_OF_A_STREAMED_WINDOW))
        #: It is read early only while the lane holds at most so much.
        self.most_held_bytes = part.slots * usual_bytes * (1 + _MARGIN) - self.piece_bytes
        self.window: ShuffleWindow | BaseException | None = None
        self.is_busy = self.is_done = False
        #: Whether a reader has used up its last window, and so will wait for this one.
        self.is_needed = False


class ReadAhead:
    """Schedules a lane's scans: at once if a reader waits for one, and otherwise as far as memory allows."""

    def __init__(self, spec: LoaderSpec, source: int, order: Order, workers: Workers) -> None:
        self._spec, self._source, self._order, self._workers = spec, source, order, workers
        self._changed, self._cancelled = threading.Condition(), threading.Event()
        #: In the order of need.
        self._scans: list[Scan] = []
        self._held_bytes = self._freed_bytes = self._bytes_between_updates = 0

    def start(self, part: ShardSlice) -> Scan:
        reading = ReadContext(self._spec.limits, cancelled=self._cancelled)
        scan = Scan(part, read_windows(self._spec, self._source, self._order, part, reading, self._workers))
        with self._changed:
            self._scans.append(scan)
            self._bytes_between_updates = scan.piece_bytes // 2
            self._schedule()
        return scan

    def take(self, scan: Scan, wait: bool) -> ShuffleWindow | None:
        """Return the scan's next window. Without `wait`, return None if it is not ready."""
        with self._changed:
            if not (scan.is_needed or scan.window):
                scan.is_needed = True
                self._schedule()
            if wait:
                self._changed.wait_for(lambda: scan.window)
            window = scan.window
            if isinstance(window, BaseException) and wait:
                raise window
            if not isinstance(window, ShuffleWindow):
                return None
            scan.window, scan.is_needed = None, False
            if scan.is_done:
                self._scans.remove(scan)
            else:
                self._schedule()
            return window

    def free(self, size: int) -> None:
        """Record that a record of this size has left its window, which may make room to read more."""
        self._freed_bytes += size
        if self._freed_bytes >= self._bytes_between_updates:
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
        may_be_early, streams = True, 0
        for scan in self._scans:
            has_room = may_be_early and self._held_bytes <= scan.most_held_bytes
            if not (scan.is_busy or scan.window) and (scan.is_needed or has_room):
                scan.is_busy, self._held_bytes = True, self._held_bytes + scan.piece_bytes
                self._workers.read(self._advance, scan)
            if not (scan.is_done or scan.part.parts):  # The next shard waits until one of the open ones is read.
                streams += 1
                may_be_early = may_be_early and streams < scan.part.slots

    def _advance(self, scan: Scan) -> None:
        size, most = 0, float("inf") if scan.part.parts else scan.piece_bytes
        window: ShuffleWindow | BaseException | None = None
        try:
            while not (window or size >= most or self._cancelled.is_set()):
                if isinstance(step := next(scan.steps), ShuffleWindow):
                    window = step
                else:
                    size += step
        except BaseException as error:
            window = error
        with self._changed:
            scan.window, scan.is_busy = window, False
            scan.is_done = isinstance(window, ShuffleWindow) and window.following is None
            self._held_bytes += size - scan.piece_bytes
            self._schedule()
            self._changed.notify_all()
            is_orphan = self._cancelled.is_set()
        if is_orphan:
            scan.steps.close()
