"""The unit that is dealt to a lane, and how a pass is cut into such units."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

#: Stands for the shard of a slice that was dealt before its shard was removed.
REMOVED = -1


class ShardSlice(NamedTuple):
    """A block, a whole shard, or a stripe of one. It holds all that is needed to read it in the same order again."""

    shard: int
    #: How many such slices a lane takes from in turn.
    slots: int
    #: A window is shuffled as a whole, and ends at either bound or with its slice.
    window_samples: int
    window_bytes: int
    #: A block is one of so many equal ranges. With no parts, the shard is read from its head.
    part: int = 0
    parts: int = 0
    #: Which of those samples it has, as in `samples[first : stop or None : stride]`.
    first: int = 0
    stop: int = 0
    stride: int = 1
    #: Numbers the slices of a source over the whole run. Shuffles and random choices are keyed by it.
    visit: int = 0
    pass_number: int = 0
    #: Where an earlier phase left it: the offset of a window, and the samples taken from that.
    offset: int = 0
    taken: int = 0
    #: All the samples that the window had; 0 if that is not known.
    window_size: int = 0
    #: If it has only some of the block's samples, their `Portion`. `first` and `stop` then count among those.
    portion: Sequence[int] = ()

    def resumed_at(self, offset: int, taken: int, window_size: int) -> ShardSlice:
        return self._replace(offset=offset, taken=taken, window_size=window_size)


class Grid(ABC):
    """Cuts a source's shards into the slices of a pass."""

    shards: int

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def slice_at(self, key: str, pass_number: int, place: int) -> ShardSlice:
        """The slice at `place` in this pass. `key` seeds the shuffle."""

    @abstractmethod
    def over(self, shards: Sequence[int]) -> Grid:
        """A grid with the same cuts for only these shards, which it numbers from 0."""
