"""The first stage: the records of one source, in one lane's order."""

from __future__ import annotations

from typing import NamedTuple

from flamingo_data.errors import ShardError
from flamingo_data.order.slices import Order, ShardSlice
from flamingo_data.sources.records import Record
from flamingo_data.state.positions import Cursor, LanePosition
from flamingo_data.stream.stats import Tally
from flamingo_data.stream.windows import ReadAhead, Scan, Window


class Found(NamedTuple):
    record: Record
    part: ShardSlice


class SliceEnd(NamedTuple):
    part: ShardSlice
    fault: ShardError | None
    #: Whether an earlier run took samples from it.
    was_resumed: bool


class Reader:
    def __init__(self, order: Order, lane: int, cursor: Cursor, ahead: ReadAhead, tally: Tally) -> None:
        self.order, self._lane, self._ahead, self.tally = order, lane, ahead, tally
        self._index, self._offset, self._taken = cursor[1:] or (cursor[0], 0, 0)
        self._was_resumed = bool(cursor[1:]) and any(cursor[2:])
        self._window: Window | None = None
        self._scan, self._next_scan = self._start(self._index, self._offset, self._taken), self._start(self._index + 1)

    def take(self) -> Found | SliceEnd | None:
        if not (self._scan and (window := self._window or self._load(self._scan, wait=True))):
            return None
        if not window.records:
            end = SliceEnd(self._scan.part, window.fault, self._was_resumed)
            self._index, self._offset, self._taken, self._window, self._was_resumed = self._index + 1, 0, 0, None, False
            self._scan, self._next_scan = self._next_scan, self._start(self._index + 1)
            return end
        record = window.records.popleft()
        self._ahead.free(record.size)
        self._taken += 1
        if not window.records and window.following is not None:
            self._offset, self._taken, self._window = window.following, 0, None
        return Found(record, self._scan.part)

    def is_ready(self) -> bool:
        """Whether `take` would return at once."""
        return bool(self._window or not self._scan or self._load(self._scan, wait=False))

    def cursor(self) -> Cursor:
        return self._index + 1, self._index, self._offset, self._taken

    def position(self) -> LanePosition:
        return {"read": self.cursor()}

    def _start(self, index: int, offset: int = 0, taken: int = 0) -> Scan | None:
        part = self.order.slice_at(self._lane, index)
        return part and self._ahead.start(part, offset, taken)

    def _load(self, scan: Scan, wait: bool) -> Window | None:
        while window := self._ahead.take(scan, wait):
            self.tally.retries += window.retries
            if window.records or window.following is None:
                break
            self._offset, self._taken = window.following, 0
        self._window = window
        return window
