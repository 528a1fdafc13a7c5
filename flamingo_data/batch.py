"""What a batch tells about itself: `batch.info`."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Callable, NamedTuple

import torch


class SampleInBatch(NamedTuple):
    """Where one example of a batch came from, and where it lies."""

    source: int
    shard: int
    key: str
    row: int
    #: Its tokens in that row, if the task tells.
    start: int = 0
    stop: int = 0
    record: Any = None


class SamplesInBatch(list[SampleInBatch]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A named tuple takes four times as long to pickle as a plain one."""
        return _named, (list(map(tuple, self)),)


def _named(samples: list[tuple[Any, ...]]) -> list[SampleInBatch]:
    return list(map(partial(tuple.__new__, SampleInBatch), samples))


class Span(NamedTuple):
    """An example is `input_ids[row, start:stop]`. Both ends are 0 if its task does not count tokens."""

    row: int
    start: int
    stop: int


@dataclasses.dataclass
class OptimizerStep:
    """The batches of one rank that one optimizer step accumulates. Their `info` shares it."""

    #: The weight of those that the loader has given, and how many are still to come.
    weight: float = 0.0
    batches_left: int = 0
    #: By what the framework divides each batch's loss.
    divisor: int = 1
    #: Gives the weight of so many upcoming batches. It is only called if the loss needs it, since it reads ahead.
    weight_ahead: Callable[[int], float] | None = None
    #: Why the step's weight cannot be known, if so.
    refusal: str = ""

    def total_weight(self) -> float:
        return self.weight + (self.weight_ahead(self.batches_left) if self.batches_left and self.weight_ahead else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy cannot reach the loader, so it gets the total now."""
        return OptimizerStep, (self.total_weight(), 0, self.divisor, None, self.refusal)


class BatchInfo:
    """`keys`, `sources` and `spans` have an entry for each example, row by row. Those of filler rows come last."""

    def __init__(
        self,
        samples: Sequence[SampleInBatch],
        source_names: Sequence[str],
        rows: int,
        real_rows: int,
        weight: float,
    ) -> None:
        self._samples, self._source_names = samples, source_names
        #: The rows, and how many of them come before the filler.
        self.rows, self.real_rows = rows, real_rows
        #: What the batch counts for in a mean: the weights of its trained tokens, or without any labels its real rows.
        self.weight = float(weight)  # Lightning would round a mean of integers over ranks.
        #: Whether it is the last of an optimizer step.
        self.ends_step = True
        self.optimizer_step: OptimizerStep | None = None

    @cached_property
    def keys(self) -> list[str]:
        return [sample.key for sample in self._samples]

    @cached_property
    def sources(self) -> list[str]:
        return [self._source_names[sample.source] for sample in self._samples]

    @cached_property
    def spans(self) -> list[Span]:
        return [Span(sample.row, sample.start, sample.stop) for sample in self._samples]

    @cached_property
    def records(self) -> list[Any]:
        """With `prompts_only`, each row's record without its media. Filler has None, so it cannot be scored twice."""
        return [sample.record if sample.row < self.real_rows else None for sample in self._samples]

    @property
    def filler(self) -> list[bool]:
        """For each row, whether it is only there for equal steps."""
        return [row >= self.real_rows for row in range(self.rows)]

    def of_real_rows(self) -> BatchInfo:
        """The info of this batch without its filler."""
        samples = [sample for sample in self._samples if sample.row < self.real_rows]
        info = BatchInfo(samples, self._source_names, self.real_rows, self.real_rows, self.weight)
        info.ends_step, info.optimizer_step = self.ends_step, self.optimizer_step
        return info

    def __repr__(self) -> str:
        return f"BatchInfo(keys={self.keys}, sources={self.sources}, spans={self.spans}, filler={self.filler})"


class Batch(dict[str, Any]):
    """A dict of tensors that has `info` and `to(device)`."""

    info: BatchInfo

    def to(self, device: torch.device | str | int, non_blocking: bool | None = None) -> Batch:
        """A copy on `device`. By default only a copy to CUDA does not block: no other is ordered before its readers."""
        is_cuda = torch.device(device).type == "cuda"
        return _moved_values(self, device, is_cuda if non_blocking is None else non_blocking)

    def copy(self) -> Batch:
        return copy.copy(self)


def with_info(batch: Any, info: BatchInfo | None) -> Any:
    """The batch with `info`, if it is a dict or a `UserDict`. A tuple or another class of a task's stays as it is."""
    batch = Batch(batch) if type(batch) is dict else batch
    if info and isinstance(batch, (Batch, UserDict)):
        vars(batch)["info"] = info
    return batch


def info_of(batch: Any) -> BatchInfo | None:
    info = getattr(batch, "info", None)
    return info if isinstance(info, BatchInfo) else None


def _moved(value: Any, device: Any, non_blocking: bool) -> Any:
    """Frameworks leave the whole move to a batch's `to`, so it reaches all that they would."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=non_blocking)
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, (dict, UserDict)):
        return _moved_values(value, device, non_blocking)
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))([_moved(item, device, non_blocking) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        return dataclasses.replace(value, **_moved_values(fields, device, non_blocking))
    return value


def _moved_values(mapping: Mapping[Any, Any], device: Any, non_blocking: bool) -> Any:
    moved: Any = copy.copy(mapping)
    moved.update({name: _moved(value, device, non_blocking) for name, value in mapping.items()})
    return moved
