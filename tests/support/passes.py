"""One pass of the caption or MMC4 task over a shard, as text and grey levels."""

import functools
import re
from typing import NamedTuple

import torch

from flamingo_data import Loader
from tests.support.tokenizers import EOS, make_tokenizer

tokenizer = functools.cache(make_tokenizer)


class Pass(NamedTuple):
    texts: list
    #: For each sample, its images as bytes of shape (N, 3, 16, 16).
    images: list
    stats: dict

    @property
    def captions(self):
        return [re.fullmatch(r"(?s)<image>(.*)<\|endofchunk\|>", text)[1] for text in self.texts]

    @property
    def levels(self):
        return [images.float().mean((1, 2, 3)).tolist() for images in self.images]

    def detail(self, reason):
        return {**self.stats["skipped_examples"], **self.stats["shard_error_examples"]}[reason][0]["detail"]


def read_pass(shards, task="caption", **options):
    texts, images = [], []
    with Loader(
        sources=[{"shards": shards}],
        task={"type": task, "max_tokens": 128},
        tokenizer=tokenizer(),
        image_processor={"size": 16},
        **{"uint8_images": True, "evaluate": True, "batch_size": 1, "workers": 0, **options},
    ) as loader:
        for batch in loader:
            ids = batch["input_ids"][batch["attention_mask"].to(torch.bool)]
            texts.append(tokenizer().decode(ids).removesuffix(EOS))
            images.append(batch["images"].reshape(-1, 3, 16, 16)[: int(batch["num_images"])].clone())
        return Pass(texts, images, loader.stats())
