"""The tasks as plain functions, for users who build their own webdataset pipelines.

Having no place in a stream, they draw from Python's `random`.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.documents.embedded import EmbeddedJson
from flamingo_data.documents.mmc4 import Mmc4Reader
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.errors import Skip
from flamingo_data.formats.chunks import Chunker
from flamingo_data.formats.slots import Example, pad
from flamingo_data.integrations.openflamingo.batches import Mmc4Batches
from flamingo_data.media.decoding import to_rgb
from flamingo_data.task import Sample
from flamingo_data.tasks.context import TaskContext

Text = tuple[torch.Tensor, torch.Tensor]


def filter_no_caption_or_no_image(sample: Mapping[str, Any]) -> bool:
    return "txt" in sample and any(suffix in sample for suffix in IMAGE_SUFFIXES)


def preprocess_image(sample: Sequence[Image.Image], image_processor: Any) -> torch.Tensor:
    """PIL images as (N, 3, H, W), each mirrored with probability one half."""
    transform = _context(_objects(None, image_processor)).transform
    return transform.stack([transform.apply(np.asarray(to_rgb(image)), random.random() < 0.5) for image in sample])


def preprocess_laion_text(sample: Sequence[str], tokenizer: Any, max_tokens: int = 32) -> Text:
    """Captions as ids and mask, each (N, longest)."""
    encoder = _context(_objects(tokenizer, None)).encoder
    chunker = Chunker(encoder)
    try:
        texts = [chunker.caption(encoder.clean(caption).strip()) for caption in sample]
    except Skip as skip:
        raise ValueError(f"A caption was rejected: {skip}") from None
    return _text(encoder.encode_all(texts, max_tokens), encoder.required_pad_id(), None)


def preprocess_interleaved(
    sample: Sequence[Any],
    tokenizer: Any,
    clip_processor: Any,
    sim_threshold: float,
    min_num_images: int,
    max_num_images: int,
    max_tokens: int = 256,
) -> tuple[torch.Tensor, Text]:
    """The JSON in `sample[0]` as images (max_num_images, 3, H, W), and ids and mask (1, max_tokens)."""
    options = sim_threshold, min_num_images, max_num_images, max_tokens
    task = _mmc4_task(_objects(tokenizer, clip_processor), *options)
    raw = Sample("", {}, random_key=random.getrandbits(64))
    try:
        content = cast(Mmc4Reader, task.reader).parse_json(_parsed(sample[0], raw), TrackedRecord(raw))
        example: Example = task.write(content, raw)
    except Skip as skip:
        raise ValueError(f"The document was rejected: {skip}") from None
    images = task.batcher.transform.stack([*example.images, *[None] * (max_num_images - len(example.images))])
    return images, _text([example.ids], task.pad_id, max_tokens)


def preprocess_gpt_interleaved(
    info: Mapping[str, Any],
    tokenizer: Any,
    clip_processor: Any,
    min_num_images: int,
    max_num_images: int,
    max_tokens: int = 256,
) -> tuple[torch.Tensor, Text]:
    """`preprocess_interleaved` for a parsed ChatGPT-style record."""
    record = {**info, "is_gpt": True}
    return preprocess_interleaved([record], tokenizer, clip_processor, 0, min_num_images, max_num_images, max_tokens)


def _parsed(document: Any, sample: Sample) -> EmbeddedJson:
    if isinstance(document, dict):
        return EmbeddedJson(document)
    data = document.encode(errors="surrogatepass") if isinstance(document, str) else bytes(document)
    return EmbeddedJson.parse(data, sample.limits)


def _text(rows: list[list[int]], pad_id: int, length: int | None) -> Text:
    ids, mask = pad(rows, pad_id, length)
    return torch.from_numpy(ids), torch.from_numpy(mask)


@dataclass(frozen=True)
class _UserObjects:
    """Compares by `identity`, and keeps both objects alive so that their ids stay theirs."""

    identity: tuple[Any, ...]
    parts: tuple[Any, Any] = field(compare=False)


def _objects(tokenizer: Any, image_processor: Any) -> _UserObjects:
    size = len(tokenizer) if hasattr(tokenizer, "__len__") else 0  # It changes when tokens are added.
    identity = id(tokenizer), id(image_processor), size, getattr(tokenizer, "pad_token", None)
    return _UserObjects(identity, (tokenizer, image_processor))


@lru_cache(maxsize=8)
def _context(objects: _UserObjects) -> TaskContext:
    """Copying a tokenizer and probing a processor take far longer than one call, so both are kept."""
    return TaskContext(*objects.parts)


@lru_cache(maxsize=8)
def _mmc4_task(objects: _UserObjects, threshold: float, fewest: int, most: int, max_tokens: int) -> Mmc4Batches:
    options = {"sim_threshold": threshold, "min_num_images": fewest, "max_num_images": most, "max_tokens": max_tokens}
    return Mmc4Batches(_context(objects), **options)
