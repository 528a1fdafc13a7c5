"""The caption and MMC4 tasks, with batches in the form that OpenFlamingo's train loop unpacks."""

from __future__ import annotations

from typing import Any

import torch

from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.tasks.caption import CaptionTask
from flamingo_data.tasks.mmc4 import Mmc4Task
from flamingo_data.tasks.tokens import Example, pad


class LaionBatches(CaptionTask):
    def collate(self, examples: list[Example]) -> Any:
        """`images (B, 3, H, W), (ids, mask)`"""
        images = self.transform.batch([example.images[0] for example in examples], [len(examples)])
        return images, pad([example.ids for example in examples], self.encoder.required_pad_id())


class Mmc4Batches(Mmc4Task):
    def collate(self, examples: list[Example]) -> Any:
        """`images (B, N, 3, H, W), [(ids, mask), ...]`, with each row of text as (1, L)"""
        text = pad([example.ids for example in examples], self.encoder.required_pad_id(), self.max_tokens)
        return self.image_batch(examples, self.max_num_images), Deferred(_pairs, *text)


def _pairs(pool: BufferPool, ids: Any, mask: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return list(zip(pool.copy_of(ids).split(1), pool.copy_of(mask).split(1)))
