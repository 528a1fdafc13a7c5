"""What every order says: which slices of which shards a lane reads, and how it shuffles their samples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple


class ShardSlice(NamedTuple):
    """Every `stripes`-th sample of a shard, starting with sample number `stripe`."""

    shard: int
    #: Tells this reading of the shard from others, in a sample's address.
    visit: int
    stripe: int = 0
    stripes: int = 1


class Order(ABC):
    """The order of one source, the same on every rank."""

    #: A window is shuffled as a whole, and ends at either bound or with its slice.
    window_samples: int
    window_bytes: int
    slices_per_pass: int

    @abstractmethod
    def slice_at(self, lane: int, index: int) -> ShardSlice | None:
        """None past the end of a finite order."""

    @abstractmethod
    def shuffle(self, part: ShardSlice, offset: int, size: int) -> Sequence[int]:
        """The order in which to take the samples of the window that starts at `offset`."""

    @abstractmethod
    def shard_of(self, visit: int) -> int | None:
        """None if this order makes no such visit."""

    @abstractmethod
    def random_key(self, visit: int) -> str:
        """With a sample's offset, what its random choices depend on."""
