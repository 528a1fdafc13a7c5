"""Reads one source for one lane, in the background, as shuffled windows of raw samples."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from flamingo_data.errors import ShardError, StateError
from flamingo_data.limits import Limits
from flamingo_data.order.shards import Entry, Plan
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.state.positions import Cursor
from flamingo_data.stores.streams import ReadContext

# The next window fills as the current one empties. Together they may hold this much more than one window,
# and a reader that had to stop sleeps until half of that margin is free again.
_MARGIN = 1 / 8
_MOST_WINDOWS_AHEAD = 2


@dataclass
class Run:
    """Records that follow one another in the stream. `cursor` points at the first."""

    cursor: Cursor
    entry: Entry
    records: deque[Record]
    #: The cursor that follows, if the run ends its window.
    following: Cursor | None = None
    fault: ShardError | None = None
    retries: int = 0

    def split_off(self, most: int) -> Run:
        """Remove and return the first `most` records, which must be fewer than all."""
        head = Run(self.cursor, self.entry, deque(self.records.popleft() for _ in range(most)), retries=self.retries)
        self.cursor, self.retries = self.cursor._replace(taken=self.cursor.taken + most), 0
        return head


class WindowReader:
    def __init__(
        self, shards: Source, plan: Plan, cursor: Cursor, *, most_samples: int, most_bytes: int, limits: Limits
    ) -> None:
        self._shards, self._plan = shards, plan
        self._most_samples, self._most_bytes = most_samples, most_bytes
        self._reading = ReadContext(limits)
        self._changed = threading.Condition()
        self._windows: deque[Run] = deque()
        self._read_bytes = self._taken_bytes = 0
        self._ended = False
        self._error: BaseException | None = None
        threading.Thread(target=self._read_all, args=(cursor,), name="flamingo_data.reader", daemon=True).start()

    def take(self, most: int, wait: bool) -> Run | None:
        """The next records, from one window. None at the end of the plan, or if they are not ready and not `wait`."""
        with self._changed:
            while wait and not self._windows and not self._ended:
                self._changed.wait()
            if not self._windows:
                if wait and self._error:
                    raise self._error
                return None
            run = self._windows.popleft() if len(self._windows[0].records) <= most else self._windows[0].split_off(most)
            self._taken_bytes += sum(record.size for record in run.records)
            if self._has_room(1 + _MARGIN / 2):
                self._changed.notify_all()
            return run

    def close(self) -> None:
        self._reading.cancelled.set()
        with self._changed:
            self._windows.clear()
            self._changed.notify_all()

    def _has_room(self, windows: float) -> bool:
        held = self._read_bytes - self._taken_bytes
        return not self._windows or (held < windows * self._most_bytes and len(self._windows) < _MOST_WINDOWS_AHEAD)

    def _read_all(self, cursor: Cursor) -> None:
        try:
            while not self._reading.cancelled.is_set() and (entry := self._plan.entry(cursor.entry)):
                with closing(self._read_entry(entry, cursor)) as windows:
                    for window in windows:
                        with self._changed:
                            self._windows.append(window)
                            self._changed.notify_all()
                cursor = Cursor(cursor.entry + self._plan.lanes)
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _read_entry(self, entry: Entry, cursor: Cursor) -> Generator[Run, None, None]:
        records: list[Record] = []
        size, fault = 0, None
        self._wait_for_room()
        try:
            with closing(self._shards.read(entry.shard, cursor.offset, self._reading)) as shard:
                # A later window starts at a record of its own stripe, so the cursor need not count records.
                for record in islice(shard, 0 if cursor.offset else entry.stripe, None, self._plan.stripes):
                    self._read_bytes += record.size
                    if records and (len(records) == self._most_samples or size + record.size > self._most_bytes):
                        following = Cursor(cursor.entry, record.offset)
                        yield self._window(entry, cursor, records, following, None)
                        cursor, size = following, 0
                    records.append(record)
                    size += record.size
                    if not self._wait_for_room():
                        return
        except ShardError as error:
            fault = ShardError(*error.args)  # Without the frames, which hold buffers.
        yield self._window(entry, cursor, records, Cursor(cursor.entry + self._plan.lanes), fault)

    def _wait_for_room(self) -> bool:
        """Returns False once the reader is closed."""
        cancelled = self._reading.cancelled.is_set
        if not self._has_room(1 + _MARGIN):
            with self._changed:
                self._changed.wait_for(lambda: cancelled() or self._has_room(1 + _MARGIN))
        return not cancelled()

    def _window(
        self, entry: Entry, cursor: Cursor, records: list[Record], following: Cursor, fault: ShardError | None
    ) -> Run:
        """Move `records` into a window, leaving out those that `cursor` has passed."""
        if cursor.taken > len(records) and not fault:
            raise StateError(
                f"Cannot resume: shard {self._shards.label(entry.shard)} has fewer samples than when the state was "
                "saved. Restore the shard, or start without the state."
            )
        order = self._plan.order(cursor.entry, cursor.offset, len(records))
        self._read_bytes -= sum(records[index].size for index in order[: cursor.taken])
        window = Run(cursor, entry, deque(records[index] for index in order[cursor.taken :]), following, fault)
        window.retries, self._reading.retries = self._reading.retries, 0
        records.clear()
        return window
