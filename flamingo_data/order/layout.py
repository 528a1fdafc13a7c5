"""How lanes, the logical readers, are shared among ranks."""

from __future__ import annotations

from dataclasses import dataclass

from flamingo_data.errors import ConfigError

_MOST_DEFAULT_LANES_PER_RANK = 4


@dataclass(frozen=True)
class Layout:
    """One rank's place in the job: lane `n` belongs to rank `n % world_size`."""

    lanes: int
    rank: int
    world_size: int
    #: None where a lane gives whole batches, of sizes of its own.
    batch_size: int | None

    def __post_init__(self) -> None:
        if self.lanes % self.world_size or (self.batch_size and self.global_batch % self.lanes):
            valid = [count * self.world_size for count in divisors(self.batch_size or _MOST_DEFAULT_LANES_PER_RANK)]
            raise ConfigError(
                f"{self.lanes} lanes do not fit world size {self.world_size} with batch size {self.batch_size}: the "
                f"world size must divide the lanes, and the lanes the global batch. Valid lanes: {listed(valid)}."
            )

    @classmethod
    def chosen(cls, lanes: int | None, rank: int, world_size: int, batch_size: int | None) -> Layout:
        """A layout with the given lanes, or by default up to four for each rank."""
        own = max(count for count in range(1, _MOST_DEFAULT_LANES_PER_RANK + 1) if (batch_size or 1) % count == 0)
        return cls(lanes or own * world_size, rank, world_size, batch_size)

    @property
    def own_lanes(self) -> range:
        return range(self.rank, self.lanes, self.world_size)

    @property
    def global_batch(self) -> int:
        """The rows of one step on all ranks. Without a batch size, the batches."""
        return self.world_size * (self.batch_size or 1)

    @property
    def rows_per_lane(self) -> int:
        """How many rows of each batch one lane gives."""
        return max(1, self.global_batch // self.lanes)


def divisors(number: int) -> list[int]:
    """The divisors of `number`. For a number of lanes, these are the world sizes that its state can resume on."""
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
