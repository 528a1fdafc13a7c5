"""How lanes, the logical readers, are shared among ranks."""

from __future__ import annotations

from dataclasses import dataclass

from flamingo_data.errors import ConfigError

_MOST_DEFAULT_LANES_PER_RANK = 4


@dataclass(frozen=True)
class Layout:
    lanes: int
    rank: int
    world_size: int
    batch_size: int

    def __post_init__(self) -> None:
        if self.lanes % self.world_size or self.batch_size * self.world_size % self.lanes:
            valid = [count * self.world_size for count in divisors(self.batch_size)]
            raise ConfigError(
                f"{self.lanes} lanes do not fit world size {self.world_size} with batch size {self.batch_size}: the "
                f"world size must divide the lanes, and the lanes the global batch. Valid lanes: {listed(valid)}."
            )

    @classmethod
    def chosen(cls, lanes: int | None, rank: int, world_size: int, batch_size: int | None) -> Layout:
        """With the default lanes unless given. Buckets have no batch size: there a lane gives whole batches."""
        rows = batch_size or max(1, (lanes or 1) // world_size)
        return cls(lanes or _default_lanes(rows, world_size), rank, world_size, rows)

    @property
    def own_lanes(self) -> range:
        return range(self.rank, self.lanes, self.world_size)

    @property
    def rows_per_lane(self) -> int:
        """How many rows of each batch one lane gives."""
        return self.batch_size * self.world_size // self.lanes


def _default_lanes(batch_size: int, world_size: int) -> int:
    return world_size * max(count for count in range(1, _MOST_DEFAULT_LANES_PER_RANK + 1) if batch_size % count == 0)


def divisors(number: int) -> list[int]:
    """Of a number of lanes, these are the world sizes that its state can resume on."""
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
