"""After a run is changed, first gives the samples that a packer or a bucket still held.

They are prepared again with the run's current tasks, which may split them differently.
"""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Callable

from flamingo_data.errors import FlamingoDataError, Skip
from flamingo_data.state.positions import LanePosition, SampleAddress
from flamingo_data.stream.spec import Lane
from flamingo_data.stream.stage import Fetched, Item, Stage

_SAMPLES_AHEAD = 32


class CarryOver:
    def __init__(self, examples: Stage[Item], lane: Lane) -> None:
        self._examples, self._lane, self.stats = examples, lane, examples.stats
        self._addresses: deque[SampleAddress] = deque(lane.saved["carried"])
        self._fetches: deque[Callable[[], Fetched]] = deque()
        # One address may give several examples. The last `_left` from `_begun` are at the front of `_addresses`.
        self._begun, self._left = lane.saved.get("recut", ((), 0))
        self._ready: deque[Item] = deque()
        lane.expect(self._addresses)

    def take(self) -> Item | None:
        if self._left and not self._ready:
            self._ready += self._usable(self._lane.fetch(self._begun)())[-self._left :]
        while self._addresses and not self._ready:
            self._fetches += map(self._lane.fetch, islice(self._addresses, len(self._fetches), _SAMPLES_AHEAD))
            self._begun, fetched = self._addresses.popleft(), self._fetches.popleft()()
            self._ready += self._usable(fetched)
            self._addresses.extendleft(item.origins[0].address for item in reversed(self._ready))
            source, *_ = self._begun
            self.stats.note(fetched.notes, self._lane.spec.sources[source].name)
        self._left = max(0, len(self._ready) - 1)
        if not self._ready:
            return self._examples.take()
        self._addresses.popleft()
        return self._ready.popleft()

    def position(self) -> LanePosition:
        return {
            **self._examples.position(),
            **({"carried": list(self._addresses)} if self._addresses else {}),
            **({"recut": (self._begun, self._left)} if self._left else {}),
        }

    def _usable(self, fetched: Fetched) -> list[Item]:
        value, (origin,) = fetched.items[0]
        if isinstance(value, FlamingoDataError):
            raise value
        if isinstance(value, Skip):
            self.stats.skip(value, self._lane.spec.label(origin), origin.key)
            return []
        return [Item(value, (origin._replace(carried_as=self._begun),)) for value, (origin,) in fetched.items]
