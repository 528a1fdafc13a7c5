"""The length of an OpenFlamingo epoch."""

from __future__ import annotations


def count_batches(samples: int, batch_size: int, world_size: int, workers: int, floor: bool = False) -> int:
    """Batches per rank, rounded to a multiple of the workers as OpenFlamingo's learning-rate schedule expects."""

    def divide(dividend: int, divisor: int) -> int:
        return dividend // divisor if floor else -(-dividend // divisor)

    workers = max(1, workers)
    return divide(divide(samples, batch_size * world_size), workers) * workers
