"""Between processes, a batch's position has only the cursors that have moved. With many sources, few have."""

from __future__ import annotations

from itertools import compress, count
from operator import is_not
from typing import Any, Callable

from flamingo_data.order.passes import Cursor
from flamingo_data.stream.pipeline import PositionedBatch


class MovedCursors:
    """One end's copy of the cursors. Every batch must pass the sender's `shorten` and the receiver's `restore`."""

    def __init__(self) -> None:
        self._last: dict[int, list[Cursor]] = {}

    def shorten(self, output: PositionedBatch) -> PositionedBatch:
        return _with_cursors(output, self._moved)

    def restore(self, output: PositionedBatch) -> PositionedBatch:
        return _with_cursors(output, self._all)

    def _moved(self, lane: int, cursors: list[Cursor]) -> dict[int, Cursor]:
        last, self._last[lane] = self._last.get(lane, [None] * len(cursors)), cursors
        return {source: cursors[source] for source in compress(count(), map(is_not, cursors, last))}

    def _all(self, lane: int, moved: dict[int, Cursor]) -> list[Cursor]:
        cursors = self._last[lane] = [*self._last.get(lane, moved.values())]
        for source, cursor in moved.items():
            cursors[source] = cursor
        return cursors


def _with_cursors(output: PositionedBatch, change: Callable[[int, Any], Any]) -> PositionedBatch:
    lanes = {lane: {**parts, "read": change(lane, parts["read"])} for lane, parts in output.position.lanes.items()}
    return output._replace(position=output.position._replace(lanes=lanes))
