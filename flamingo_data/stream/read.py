"""The first stage: it gives one source's records in one lane's order, one from each open slice in turn."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Optional

from flamingo_data.errors import ShardError
from flamingo_data.order.passes import Cursor, Order, next_index, open_slices
from flamingo_data.order.slices import REMOVED, ShardSlice
from flamingo_data.sources.records import Record
from flamingo_data.state.positions import LanePosition
from flamingo_data.stream.slices import ShuffleWindow
from flamingo_data.stream.stats import Stats, Traffic
from flamingo_data.stream.windows import ReadAhead, Scan

#: A record, its slice, the random key of that, and for a window's first record what fetching the window took.
#: It is a plain tuple, since one is made for every sample.
Found = tuple[Record, ShardSlice, str, Optional[Traffic]]
#: A cursor in which each open slice's four numbers are one tuple, which is quicker to copy after every sample.
Mark = tuple[Any, ...]


def cursor_at(mark: Mark) -> Cursor:
    following, *slices = mark
    return following, *chain.from_iterable(slices)


class SliceEnd(NamedTuple):
    """What a `SourceReader` gives in place of a record when a slice has ended, with the error that ended it, if any."""

    part: ShardSlice
    error: ShardError | None
    #: Whether an earlier run took samples from it.
    was_resumed: bool
    traffic: Traffic | None


@dataclass
class _Slot:
    """An open or upcoming slice, and its current window."""

    index: int
    scan: Scan
    random_key: str
    window: ShuffleWindow | None = None
    traffic: Traffic | None = None


class SourceReader:
    def __init__(self, order: Order, lane: int, cursor: Cursor, ahead: ReadAhead, stats: Stats) -> None:
        self.order, self._lane, self._ahead, self.stats = order, lane, ahead, stats
        self._next = self._next_to_start = next_index(cursor)
        self._open: deque[_Slot] = deque()
        self._upcoming: deque[_Slot] = deque()
        #: The cursor's numbers for each open slice, in the order of `_open`.
        self._numbers: deque[tuple[int, int, int, int]] = deque()
        for index, offset, taken, size in open_slices(cursor):
            if part := order.slice_at(lane, index):
                self._open.append(self._start(index, part.resumed_at(offset, taken, size)))
                self._numbers.append((index, offset, taken, size))
        self._fill()

    def take(self) -> Found | SliceEnd | None:
        if not self._open:
            return None
        slot, numbers = self._open[0], self._numbers
        window = slot.window or self.stats.timed("read", partial(self._load, slot, wait=True))
        assert window
        records, part, traffic, slot.traffic = window.records, slot.scan.part, slot.traffic, None
        index, offset, taken, _ = numbers.popleft()
        if not records:
            self._open.popleft()
            self._fill()
            return SliceEnd(part, window.error, bool(part.offset or part.taken), traffic)
        record = records.popleft()
        self._ahead.free(record.size)
        if records or window.following is None:
            numbers.append((index, offset, taken + 1, window.size))
        else:
            numbers.append((index, window.following, 0, 0))
            slot.window = None
        self._open.rotate(-1)
        return record, part, slot.random_key, traffic

    def is_ready(self) -> bool:
        """Whether `take` would return at once."""
        return bool(not self._open or self._open[0].window or self._load(self._open[0], wait=False))

    def mark(self) -> Mark:
        """The current position, in a form that is cheap to keep for every sample. `cursor_at` converts it."""
        return self._next, *self._numbers

    def position(self) -> LanePosition:
        return {"read": cursor_at(self.mark())}

    def _fill(self) -> None:
        """Open slices while there are slots. A pass is finished before the next begins."""
        while self._look_ahead(1):
            part, first = self._upcoming[0].scan.part, self._open[0].scan.part if self._open else None
            if first and (len(self._open) >= min(part.slots, first.slots) or part.pass_number != first.pass_number):
                self._look_ahead(part.slots)
                return
            slot = self._upcoming.popleft()
            self._next = slot.index + 1
            self._open.appendleft(slot)
            self._numbers.appendleft((slot.index, part.offset, part.taken, part.window_size))

    def _look_ahead(self, slices: int) -> bool:
        while len(self._upcoming) < slices and (part := self.order.slice_at(self._lane, self._next_to_start)):
            if part.shard != REMOVED:
                self._upcoming.append(self._start(self._next_to_start, part))
            self._next_to_start += 1
        return bool(self._upcoming)

    def _start(self, index: int, part: ShardSlice) -> _Slot:
        return _Slot(index, self._ahead.start(part), self.order.random_key(part.visit, part.shard))

    def _load(self, slot: _Slot, wait: bool) -> ShuffleWindow | None:
        while window := self._ahead.take(slot.scan, wait):
            slot.traffic = window.traffic.plus(slot.traffic) if slot.traffic else window.traffic
            if window.records or window.following is None:
                break
        slot.window = window
        return window
