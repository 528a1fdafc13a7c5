"""Whole shards dealt to lanes: the order of state format 1.

Visits are numbered without end, and lane `l` of `L` makes visits `l, l + L, l + 2L, ...`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from flamingo_data.order.slices import Order, ShardSlice
from flamingo_data.randomness import hash64, permutation

# Up to here every lane takes a stripe of every shard. That keeps lanes level, but each reads through every shard.
_MOST_LANES_SHARING_A_SHARD = 8


class _WholeShards(Order):
    def __init__(self, shards: int, lanes: int, key: str, window_samples: int, window_bytes: int) -> None:
        self._shards, self._lanes, self._key = shards, lanes, key
        self.window_samples, self.window_bytes = window_samples, window_bytes
        self._stripes = lanes if shards < lanes <= _MOST_LANES_SHARING_A_SHARD else -(-lanes // shards)
        self.slices_per_pass = shards * self._stripes

    @abstractmethod
    def _shard_and_stripe(self, visit: int) -> tuple[int, int] | None: ...

    def slice_at(self, lane: int, index: int) -> ShardSlice | None:
        visit = lane + index * self._lanes
        found = self._shard_and_stripe(visit)
        return found and ShardSlice(found[0], visit, found[1], self._stripes)

    def shard_of(self, visit: int) -> int | None:
        found = self._shard_and_stripe(visit)
        return found[0] if found else None


class ShuffledShards(_WholeShards):
    """Seeded passes over the shards, one after another."""

    def _shard_and_stripe(self, visit: int) -> tuple[int, int]:
        turn, place = divmod(visit, self.slices_per_pass)
        if self._stripes == self._lanes:
            step, lane = divmod(place, self._lanes)
            # Stripes change lanes with each pass, so that no lane is stuck with an unusable one.
            stripe = _shuffled(self._lanes, self._key, "stripes", turn)[lane]
            shard = _shuffled(self._shards, self._key, turn)[(step + lane) % self._shards]
        else:
            shard, stripe = divmod(_shuffled(self.slices_per_pass, self._key, turn)[place], self._stripes)
        return int(shard), int(stripe)

    def shuffle(self, part: ShardSlice, offset: int, size: int) -> Sequence[int]:
        return permutation(size, self._key, "window", part.visit, offset).tolist()

    def random_key(self, visit: int) -> str:
        return f"{self._key}/{visit}"


class ResampledShards(ShuffledShards):
    """Shards drawn with replacement."""

    def _shard_and_stripe(self, visit: int) -> tuple[int, int]:
        draw, stripe = super()._shard_and_stripe(visit)
        return hash64(self._key, visit // self.slices_per_pass, draw) % self._shards, stripe


class ShardsInTurn(_WholeShards):
    """One pass, in the order of the data."""

    def _shard_and_stripe(self, visit: int) -> tuple[int, int] | None:
        return divmod(visit, self._stripes) if visit < self.slices_per_pass else None

    def shuffle(self, part: ShardSlice, offset: int, size: int) -> Sequence[int]:
        return range(size)

    def random_key(self, visit: int) -> str:
        return f"{self._key}/{visit // self._stripes}"  # By shard, so that the number of ranks changes nothing.


@lru_cache(maxsize=32)
def _shuffled(size: int, *key: object) -> Any:
    return permutation(size, *key)
