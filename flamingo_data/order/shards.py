"""Deals whole shards to lanes: the order of `shuffle: shards`, of pipes and gzip, and of evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from flamingo_data.common.randomness import hash64, permutation
from flamingo_data.order.slices import Grid, ShardSlice

# Up to here every lane takes a stripe of every shard. That keeps lanes level, but each reads through every shard.
_MOST_LANES_SHARING_A_SHARD = 8


@dataclass(frozen=True)
class ShardGrid(Grid):
    shards: int
    lanes: int
    window_samples: int
    window_bytes: int
    #: Whether shards are drawn with replacement.
    resampled: bool = False
    shuffled: bool = True

    @property
    def stripes(self) -> int:
        """How many lanes share a shard, each taking every n-th sample.

        It is above 1 only with fewer shards than lanes.
        """
        shared_by_all = self.shards < self.lanes <= _MOST_LANES_SHARING_A_SHARD
        return self.lanes if shared_by_all else -(-self.lanes // self.shards)

    def __len__(self) -> int:
        return self.shards * self.stripes

    def slice_at(self, key: str, pass_number: int, place: int) -> ShardSlice:
        if not self.shuffled:
            shard, stripe = divmod(place, self.stripes)
        elif self.stripes == self.lanes:
            step, lane = divmod(place, self.lanes)
            # Stripes change lanes with each pass, so that no lane is stuck with an unusable one.
            stripe = int(_shuffled(self.lanes, key, "stripes", pass_number)[lane])
            shard = int(_shuffled(self.shards, key, pass_number)[(step + lane) % self.shards])
        else:
            shard, stripe = divmod(int(_shuffled(len(self), key, pass_number)[place]), self.stripes)
        if self.resampled:
            shard = hash64(key, pass_number, shard) % self.shards
        return ShardSlice(shard, 1, self.window_samples, self.window_bytes, first=stripe, stride=self.stripes)

    def over(self, shards: Sequence[int]) -> ShardGrid:
        return replace(self, shards=len(shards))


@lru_cache(maxsize=32)
def _shuffled(size: int, *key: object) -> Any:
    return permutation(size, *key)
