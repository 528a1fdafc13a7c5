"""What went into each shard and what was left out, as an output folder stores it, and the sums of that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flamingo_data.errors import Skip
from flamingo_data.stream.stats import Stats

# A receipt has one table of reasons. These mark the ones that count something else than samples.
OF_AN_IMAGE, OF_A_CAPTION, OF_A_SHARD = "image:", "caption:", "shard:"


def skip_image(stats: Stats, skip: Skip, place: str) -> None:
    """Count an image that is left out of a document which is kept."""
    stats.skip(Skip(OF_AN_IMAGE + skip.reason, skip.detail), place, "")


@dataclass(frozen=True)
class Receipt:
    """A shard with no samples has a receipt but no file."""

    samples: int
    bytes: int
    skipped: dict[str, int]
    #: The writer's fingerprint of this shard's own inputs, if it gave one.
    inputs: str = ""
    #: The first case of each reason in `skipped`.
    examples: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, stats: Stats, samples: int = 0, size: int = 0, inputs: str = "") -> Receipt:
        examples = {
            reason: f"{' of '.join(filter(None, (first.key, first.shard)))}: {first.detail}"[:400]
            for reason, (first, *_) in stats.incidents.items()
        }
        return cls(samples, size, dict(sorted(stats.skipped.items())), inputs, examples)

    def losses(self, mark: str = "") -> dict[str, int]:
        """The counts under one mark, by reason. Without a mark, those of samples."""
        return {_bare(why): count for why, count in self.skipped.items() if why == mark + _bare(why)}


def add_up(receipts: Sequence[Receipt]) -> Receipt:
    skipped: Counter[str] = sum((Counter(each.skipped) for each in receipts), Counter())
    examples = {why: case for each in reversed(receipts) for why, case in each.examples.items()}
    samples, size = sum(each.samples for each in receipts), sum(each.bytes for each in receipts)
    return Receipt(samples, size, dict(skipped.most_common()), "", examples)


def report(output_dir: Path, receipts: Sequence[Receipt], kept: int) -> dict[str, Any]:
    """What `convert` and `prepare` both tell of finished shards. `kept` of them were there before this run."""
    total = add_up(receipts)
    return {
        "output_dir": str(output_dir),
        "shards": sum(each.samples > 0 for each in receipts),
        "kept": kept,
        "samples": total.samples,
        "bytes": total.bytes,
        "skipped": total.losses(),
        "examples": {_bare(why): case.rstrip(": ") for why, case in total.examples.items()},
    }


def _bare(reason: str) -> str:
    return reason.removeprefix(OF_AN_IMAGE).removeprefix(OF_A_CAPTION).removeprefix(OF_A_SHARD)
