"""Gives first the samples that a packer or a bucket still held when the run was changed."""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Callable

from flamingo_data.errors import FlamingoDataError, Skip
from flamingo_data.state.positions import LanePosition, SampleAddress
from flamingo_data.stream.stage import Item, Lane, Stage
from flamingo_data.task import Pieces

_SAMPLES_AHEAD = 32


class Carrier:
    def __init__(self, examples: Stage[Item], lane: Lane) -> None:
        self._examples, self._lane, self.tally = examples, lane, examples.tally
        self._addresses: deque[SampleAddress] = deque(lane.saved["carried"])
        self._fetches: deque[Callable[[], Item]] = deque()

    def take(self) -> Item | None:
        while self._addresses:
            self._fetches += map(self._lane.fetch, islice(self._addresses, len(self._fetches), _SAMPLES_AHEAD))
            self._addresses.popleft()
            value, (origin,) = self._fetches.popleft()()
            if isinstance(value, FlamingoDataError):
                raise value
            pieces = value if isinstance(value, Pieces) else [value]
            if isinstance(value, Skip):
                self.tally.skip(value, self._lane.spec.label(origin), origin.key)
            elif origin.piece < len(pieces):
                return Item(pieces[origin.piece], (origin,))
            else:
                self.tally.notes["piece_lost_in_change"] += 1  # Its document is now split into fewer.
        return self._examples.take()

    def position(self) -> LanePosition:
        return {**self._examples.position(), **({"carried": list(self._addresses)} if self._addresses else {})}
