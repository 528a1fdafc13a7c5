"""Rows and batches for a processor's model. All its tasks share them, which is what lets them mix and pack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flamingo_data.common.checks import at_least
from flamingo_data.common.limits import MB
from flamingo_data.descriptions import Row
from flamingo_data.errors import ConfigError
from flamingo_data.formats.format import UNBOUNDED, Budget
from flamingo_data.formats.processor.adapter import Adapter
from flamingo_data.formats.processor.batches import Collator, as_model_inputs
from flamingo_data.formats.processor.readback import describe
from flamingo_data.formats.processor.writer import ModelExample

# Every lane holds a block of decoded images, and one image in tiles can take over 10 MB.
_BLOCK_BYTES = 256 * MB


@dataclass(frozen=True)
class ModelBatcher:
    adapter: Adapter
    collator: Collator
    most: Budget
    #: `packing.max_patches`, if it is set.
    row_patches: int | None
    tokens_per_second: int | None

    def collate(self, examples: list[ModelExample]) -> Any:
        return as_model_inputs(self.collator.padded(examples))

    def collate_packed(self, rows: list[list[ModelExample]]) -> Any:
        rotary = self.adapter.rotary and replace(self.adapter.rotary, tokens_per_second=self.tokens_per_second)
        return as_model_inputs(self.collator.packed(rows, self.most.tokens, rotary))

    def cost(self, example: ModelExample) -> tuple[int, ...]:
        return len(example.ids), len(example.images), example.patches

    def budget(self) -> Budget:
        return self.most

    def block_budget(self, rows: int) -> Budget:
        return Budget(rows * self.most.tokens, UNBOUNDED, _BLOCK_BYTES // self.adapter.patch_bytes)

    def packing_options(self) -> list[Any]:
        return [*self.most]

    def mixed_with(self, others: Sequence[ModelBatcher]) -> ModelBatcher:
        every = [self, *others]
        rate = next(filter(None, (each.tokens_per_second for each in every)), None)
        return replace(self, most=Budget(*map(max, zip(*(each.most for each in every)))), tokens_per_second=rate)

    def with_rows_of(self, max_tokens: int | None, max_images: int | None) -> ModelBatcher:
        """Images are not stacked in slots, so by default only its tokens bound a row."""
        if self.row_patches and UNBOUNDED > self.most.patches > self.row_patches:
            raise ConfigError(f"packing.max_patches must be at least the task's max_patches, {self.most.patches}.")
        tokens = at_least(self.most.tokens, max_tokens or self.most.tokens, "packing.max_tokens")
        images = at_least(self.most.images, max_images or UNBOUNDED, "packing.max_images")
        return replace(self, most=Budget(tokens, images, self.row_patches or self.most.patches))

    def with_stand_ins(self, stand_ins: Mapping[str, ModelExample]) -> ModelBatcher:
        return replace(self, collator=replace(self.collator, stand_ins=stand_ins))

    def lacking(self, examples: Sequence[ModelExample]) -> list[str]:
        return self.collator.lacking(examples)

    def image_tokens(self, example: ModelExample) -> Sequence[int]:
        return example.images

    def describe(self, batch: Any) -> list[Row] | None:
        return describe(batch, self.adapter, self.collator)
