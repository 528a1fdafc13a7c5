"""Which shard is read when. Pure functions of integers, the same on every rank.

A plan is an endless list of entries, and lane `l` of `L` reads entries `l, l + L, l + 2L, ...`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any, NamedTuple

from flamingo_data.randomness import hash64, permutation

# Up to here every lane takes a stripe of every shard. That keeps lanes level, but each reads through every shard.
_MOST_LANES_SHARING_A_SHARD = 8


class Entry(NamedTuple):
    """Every `Plan.stripes`-th sample of a shard, starting with sample number `stripe`."""

    shard: int
    stripe: int


class Plan(ABC):
    def __init__(self, shards: int, lanes: int, key: str) -> None:
        self.shards, self.lanes, self.key = shards, lanes, key
        if shards < lanes <= _MOST_LANES_SHARING_A_SHARD:
            self.stripes = lanes
        else:
            self.stripes = -(-lanes // shards)
        self.entries_per_pass = shards * self.stripes

    @abstractmethod
    def entry(self, number: int) -> Entry | None:
        """None past the end of a finite plan."""

    @abstractmethod
    def order(self, number: int, offset: int, size: int) -> list[int]:
        """The order in which to take the samples of the window at `offset` in entry `number`."""

    @abstractmethod
    def random_key(self, number: int) -> str:
        """What the random choices for samples of entry `number` are keyed by."""


class TrainingPlan(Plan):
    """Seeded passes over the shards, one after another."""

    def __init__(self, shards: int, lanes: int, key: str, resampled: bool) -> None:
        super().__init__(shards, lanes, key)
        self._resampled = resampled

    def entry(self, number: int) -> Entry:
        turn, place = divmod(number, self.entries_per_pass)
        if self.stripes == self.lanes:
            step, lane = divmod(place, self.lanes)
            # Stripes change lanes with each pass, so that no lane is stuck with an unusable one.
            stripe = _shuffled(self.lanes, self.key, "stripes", turn)[lane]
            slot = _shuffled(self.shards, self.key, turn)[(step + lane) % self.shards]
        else:
            slot, stripe = divmod(_shuffled(self.entries_per_pass, self.key, turn)[place], self.stripes)
        return Entry(hash64(self.key, turn, int(slot)) % self.shards if self._resampled else int(slot), int(stripe))

    def order(self, number: int, offset: int, size: int) -> list[int]:
        return permutation(size, self.key, "window", number, offset).tolist()

    def random_key(self, number: int) -> str:
        return f"{self.key}/{number}"


class EvaluationPlan(Plan):
    """One pass, in the order of the data."""

    def entry(self, number: int) -> Entry | None:
        return Entry(*divmod(number, self.stripes)) if number < self.entries_per_pass else None

    def order(self, number: int, offset: int, size: int) -> list[int]:
        return list(range(size))

    def random_key(self, number: int) -> str:
        return f"{self.key}/{number // self.stripes}"  # By shard, so that the number of ranks changes nothing.


@lru_cache(maxsize=32)
def _shuffled(size: int, *key: object) -> Any:
    return permutation(size, *key)
