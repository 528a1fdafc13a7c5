"""Everything that a loader was asked for, checked, in a form that can be sent to its worker process."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flamingo_data import checks
from flamingo_data.limits import MB, Limits
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.task import BucketedTask, PackableTask, Task

WINDOW_SAMPLES = 5_000
WINDOW_BYTES = 64 * MB
EPOCH_MODES = ("continue", "restart")
ERROR_POLICIES = ("skip", "raise")


@dataclass(frozen=True)
class SourceSpec:
    name: str
    shards: Source
    task: Task
    weight: float = 1.0
    #: The suffix that the task asks for, to the suffixes in the shards that may stand for it.
    members: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def read(self, record: Record) -> dict[str, bytes]:
        """A record's members under the suffixes that the task asks for. An unusable record raises its `Skip`."""
        if record.problem:
            raise record.problem
        members = record.read()
        if not self.members:
            return members
        found = {wanted: [members[name] for name in names if name in members] for wanted, names in self.members.items()}
        kept = {suffix: data for suffix, data in members.items() if suffix not in found}
        return {**kept, **{wanted: data[0] for wanted, data in found.items() if data}}


@dataclass
class LoaderSpec:
    sources: Sequence[SourceSpec]
    #: The task that makes the batches.
    collator: Task
    #: None for an evaluation pass, which ends with its data.
    epoch_length: int | None
    seed: int = 0
    workers: int = 0
    resampled: bool = False
    epoch_mode: str = "continue"
    window_samples: int = WINDOW_SAMPLES
    window_bytes: int = WINDOW_BYTES
    #: Rows that are packed together; None for no packing.
    block_rows: int | None = None
    limits: Limits = field(default_factory=Limits)
    on_shard_error: str = "skip"
    on_task_error: str = "raise"

    def __post_init__(self) -> None:
        self.seed = checks.whole_number("seed", self.seed, None)
        self.workers = checks.whole_number("workers", self.workers, 0)
        self.resampled = checks.flag("resampled", self.resampled)
        self.window_samples = checks.whole_number("window_samples", self.window_samples)
        self.window_bytes = checks.whole_number("window_bytes", self.window_bytes)
        checks.choice("epoch_mode", self.epoch_mode, EPOCH_MODES)
        checks.choice("on_shard_error", self.on_shard_error, ERROR_POLICIES)
        checks.choice("on_task_error", self.on_task_error, ERROR_POLICIES)

    @property
    def training(self) -> bool:
        return self.epoch_length is not None

    @property
    def continues(self) -> bool:
        """Whether an epoch starts where the last one ended."""
        return self.training and self.epoch_mode == "continue"

    @property
    def bucketed(self) -> bool:
        return isinstance(self.collator, BucketedTask)

    def fingerprint(self) -> dict[str, Any]:
        """What fixes the order of samples, as flat fields so that a mismatch can be named."""
        packer = self.collator if self.block_rows and isinstance(self.collator, PackableTask) else None
        fields: dict[str, Any] = {
            "seed": self.seed,
            "resampled": self.resampled,
            "epoch_mode": self.epoch_mode if self.training else "evaluate",
            "window_samples": self.window_samples,
            "window_bytes": self.window_bytes,
            "packing": packer and [self.block_rows, *packer.packing_options()],
            "weights": [source.weight for source in self.sources] if len(self.sources) > 1 else None,
        }
        for index, source in enumerate(self.sources):
            own = {"shards": source.shards.fingerprint(), "members": dict(source.members) or None}
            own.update({f"task.{name}": value for name, value in source.task.options().items()})
            fields.update({f"sources[{index}].{name}" if index else name: value for name, value in own.items()})
        return {name: _scalar(value) for name, value in fields.items()}


def _scalar(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    return json.dumps(value, sort_keys=True, default=str)
