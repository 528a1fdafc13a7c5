"""What a writer leaves out of a shard."""

from __future__ import annotations

from collections import Counter

from flamingo_data.errors import Skip

OF_AN_IMAGE = "image:"  # Receipts keep one table of reasons; this marks those that count images and not samples.


class Tally:
    """What one shard leaves out, with the first case of each reason."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}

    def skip_sample(self, skip: Skip, place: str) -> None:
        self.counts[skip.reason] += 1
        self.examples.setdefault(skip.reason, f"{place}: {skip.detail}"[:400])

    def skip_image(self, skip: Skip, place: str) -> None:
        self.skip_sample(Skip(OF_AN_IMAGE + skip.reason, skip.detail), place)
