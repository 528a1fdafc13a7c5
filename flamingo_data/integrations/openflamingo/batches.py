"""The caption and MMC4 tasks, with batches in the form that OpenFlamingo's train loop unpacks."""

from __future__ import annotations

from typing import Any

import torch

from flamingo_data.common import checks
from flamingo_data.formats.flamingo import FlamingoFormat
from flamingo_data.formats.slots import Example, SlotBatcher, pad
from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.tasks.caption import CaptionTask
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.document import DocumentTask
from flamingo_data.tasks.recipes import options_model


class OpenFlamingoTask(DocumentTask):
    """It accepts the samples that OpenFlamingo's own loaders do, which look at no other field."""

    accounts_for_fields = False
    batcher: SlotBatcher
    name: str

    def __init__(self, context: TaskContext, **options: Any) -> None:
        valid = checks.validate(options_model(self.name, FlamingoFormat), options)
        super().__init__(context, self.name, FlamingoFormat, valid)
        self.pad_id = context.encoder.required_pad_id()


class LaionBatches(OpenFlamingoTask, CaptionTask):
    name = "caption"

    def collate(self, examples: list[Example]) -> Any:
        """`images (B, 3, H, W), (ids, mask)`"""
        images = self.batcher.transform.batch([example.images[0] for example in examples], [len(examples)])
        return images, pad([example.ids for example in examples], self.pad_id)

    def tokens_in_a_row(self, batch: Any) -> int:
        _, (ids, _) = batch
        return ids.shape[1]


class Mmc4Batches(OpenFlamingoTask):
    name = "mmc4"

    def collate(self, examples: list[Example]) -> Any:
        """`images (B, N, 3, H, W), [(ids, mask), ...]`, with each row of text as (1, L)"""
        text = pad([example.ids for example in examples], self.pad_id, self.example_budget.tokens)
        return self.batcher.image_batch(examples, self.example_budget.images), Deferred(_pairs, *text)

    def tokens_in_a_row(self, batch: Any) -> int:
        return self.example_budget.tokens


def _pairs(pool: BufferPool, ids: Any, mask: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return list(zip(pool.copy_of(ids).split(1), pool.copy_of(mask).split(1)))
