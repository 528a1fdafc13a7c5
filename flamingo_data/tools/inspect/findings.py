"""What `inspect` has found, as plain data. These are the fields of its JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flamingo_data.descriptions import FieldUse


@dataclass
class DataSet:
    name: str
    task: str
    #: The keys of its source, but for the name and the task.
    source: dict[str, Any]
    #: The files of each split, and the split that the source reads.
    splits: dict[str, int]
    split: str
    samples: int
    is_exact: bool
    bytes: int
    fields: FieldUse
    #: Each field that the source ignores, to the content that it holds.
    ignored: dict[str, str]
    #: For each kind, the fewest and the most in a sample.
    media: dict[str, tuple[int, int]]
    media_place: str
    #: One sample, a line for each turn.
    example: Sequence[str]
    #: How many samples were read, and those of them that the task skips, by reason.
    looked_at: int
    skipped: dict[str, int]
    #: Whether its samples are clips with captions, which the `video` task reads too.
    has_video_captions: bool = False
    #: Whether counting its samples would mean a large download.
    is_slow_to_count: bool = False
    #: Why a config cannot use it as it is.
    problem: str = ""

    @property
    def size(self) -> str:
        samples = self.samples if self.is_exact else int(float(f"{self.samples:.2g}"))
        files = self.splits[self.split]
        amount = f"{self.bytes / 1e9:,.1f} GB" if self.bytes >= 1e9 else f"{max(self.bytes / 1e6, 0.1):,.1f} MB"
        counted = f"{'about ' * (not self.is_exact)}{samples:,} sample{'s' * (samples != 1)}"
        return f"{counted} in {files:,} file{'s' * (files != 1)}, {amount}"


@dataclass
class Unplaced:
    """Files that are neither a data set nor its media."""

    first: str
    files: int
    why: str


@dataclass
class Inspection:
    path: str
    data_sets: list[DataSet] = field(default_factory=list)
    unplaced: list[Unplaced] = field(default_factory=list)
