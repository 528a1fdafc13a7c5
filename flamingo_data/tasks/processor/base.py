"""What all tasks with a processor share, which is what lets them mix and pack."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flamingo_data.common.limits import MB
from flamingo_data.descriptions import Row
from flamingo_data.errors import ConfigError
from flamingo_data.task import PackableTask, Sample, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.processor.batches import as_model_inputs
from flamingo_data.tasks.processor.readback import describe
from flamingo_data.tasks.processor.writer import Budget, ModelExample
from flamingo_data.tasks.tokens import at_least

_MAX_TOKENS = 2048
UNBOUNDED = sys.maxsize
# Every lane holds a block of decoded images, and one image in tiles can take over 10 MB.
_BLOCK_BYTES = 256 * MB
_NOTHING_FITS = (
    "No trained token lies within max_tokens, max_images and max_patches. "
    "Raise them, or lower the size of images in the processor."
)


class ProcessorTask(PackableTask):
    samples_per_job = 4
    #: Its name in a config.
    kind: str
    tokens_per_second: int | None = None

    def __init__(self, context: TaskContext, max_tokens: int | None, max_images: int, max_patches: int | None) -> None:
        """An example may by default be as large as a packed row."""
        self.adapter, self._row_patches = context.adapter, context.row_patches
        encoder = self.adapter.encoder
        fewest = len(encoder.prefix) + len(encoder.suffix) + 2
        tokens = at_least(fewest, max_tokens or context.row_tokens or _MAX_TOKENS, "max_tokens")
        self.most = Budget(tokens, max_images, max_patches or context.row_patches or UNBOUNDED)

    def cleaned(self, text: str, sample: Sample) -> str:
        if (clean := self.adapter.clean(text)) != text and "marker_removed" not in sample.notes:
            sample.note("marker_removed")
        return clean

    def collate(self, examples: list[ModelExample]) -> Any:
        return as_model_inputs(self.adapter.collator.padded(examples))

    def collate_packed(self, rows: list[list[ModelExample]]) -> Any:
        rotary = self.adapter.rotary and replace(self.adapter.rotary, tokens_per_second=self.tokens_per_second)
        return as_model_inputs(self.adapter.collator.packed(rows, self.most.tokens, rotary))

    def cost(self, example: ModelExample) -> tuple[int, ...]:
        return len(example.ids), len(example.images), example.patches

    def budget(self) -> Any:
        return self.most

    def block_budget(self, rows: int) -> Any:
        return rows * self.most.tokens, UNBOUNDED, _BLOCK_BYTES // self.adapter.patch_bytes

    def mixed_with(self, others: Sequence[Task]) -> Task:
        super().mixed_with(others)
        tasks = [self, *(task for task in others if isinstance(task, ProcessorTask))]
        widest = copy.copy(self)
        widest.most = Budget(*map(max, zip(*(task.most for task in tasks))))
        widest.tokens_per_second = next(filter(None, (task.tokens_per_second for task in tasks)), None)
        return widest

    def with_rows_of(self, max_tokens: int | None, max_images: int | None) -> ProcessorTask:
        """Images are not stacked in slots, so by default only its tokens bound a row."""
        self.adapter.check_packing()
        if self._row_patches and UNBOUNDED > self.most.patches > self._row_patches:
            raise ConfigError(f"packing.max_patches must be at least the task's max_patches, {self.most.patches}.")
        tokens = at_least(self.most.tokens, max_tokens or self.most.tokens, "packing.max_tokens")
        images = at_least(self.most.images, max_images or UNBOUNDED, "packing.max_images")
        packer = copy.copy(self)
        packer.most = Budget(tokens, images, self._row_patches or self.most.patches)
        return packer

    def image_tokens(self, example: ModelExample) -> Sequence[int]:
        return example.images

    def describe(self, batch: Any) -> list[Row] | None:
        return describe(batch, self.adapter)

    def options(self) -> dict[str, Any]:
        bounds = {f"max_{name}": None if most == UNBOUNDED else most for name, most in self.most._asdict().items()}
        return {"type": self.kind, "processor": self.adapter.fingerprint, **bounds}

    def advice(self, skipped: Mapping[str, int]) -> str:
        return _NOTHING_FITS if "nothing_to_train" in skipped else ""
