"""The tasks as plain functions, for users who build their own webdataset pipelines.

Having no place in a stream, they draw from Python's `random`.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Callable

import numpy as np
import torch
from PIL import Image

from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.errors import Skip
from flamingo_data.media.decoding import to_rgb
from flamingo_data.task import Sample
from flamingo_data.tasks.chunks import ChunkFormat
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.mmc4 import Mmc4Task
from flamingo_data.tasks.mmc4.embedded import EmbeddedJson
from flamingo_data.tasks.tokens import Example, pad

Text = tuple[torch.Tensor, torch.Tensor]


def filter_no_caption_or_no_image(sample: Mapping[str, Any]) -> bool:
    return "txt" in sample and any(suffix in sample for suffix in IMAGE_SUFFIXES)


def preprocess_image(sample: Sequence[Image.Image], image_processor: Any) -> torch.Tensor:
    """PIL images as (N, 3, H, W), each mirrored with probability one half."""
    transform = _context(None, image_processor).transform
    return transform.stack([transform.apply(np.asarray(to_rgb(image)), random.random() < 0.5) for image in sample])


def preprocess_laion_text(sample: Sequence[str], tokenizer: Any, max_tokens: int = 32) -> Text:
    """Captions as ids and mask, each (N, longest)."""
    encoder = _context(tokenizer, None).encoder
    text_format = ChunkFormat(encoder)
    try:
        texts = [text_format.caption(encoder.clean(caption).strip()) for caption in sample]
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
    task = Mmc4Task(
        _context(tokenizer, clip_processor),
        sim_threshold=sim_threshold,
        min_num_images=min_num_images,
        max_num_images=max_num_images,
        max_tokens=max_tokens,
    )
    if isinstance(document := sample[0], dict):
        return _document(task, lambda raw: task.prepare_record(EmbeddedJson(document), raw), {})
    data = document.encode(errors="surrogatepass") if isinstance(document, str) else bytes(document)
    return _document(task, task.prepare, {"json": data})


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


def _document(task: Mmc4Task, prepare: Callable[[Sample], Any], members: dict[str, bytes]) -> tuple[torch.Tensor, Text]:
    try:
        example: Example = prepare(Sample("", members, random_key=random.getrandbits(64)))
    except Skip as skip:
        raise ValueError(f"The document was rejected: {skip}") from None
    images = task.transform.stack([*example.images, *[None] * (task.max_num_images - len(example.images))])
    return images, _text([example.ids], task.encoder.required_pad_id(), task.max_tokens)


def _text(rows: list[list[int]], pad_id: int, length: int | None) -> Text:
    ids, mask = pad(rows, pad_id, length)
    return torch.from_numpy(ids), torch.from_numpy(mask)


@dataclass(frozen=True)
class _Pair:
    """Compares by `identity`, and keeps both objects alive so that their ids stay theirs."""

    identity: tuple[Any, ...]
    parts: tuple[Any, Any] = field(compare=False)


def _context(tokenizer: Any, image_processor: Any) -> TaskContext:
    """Copying a tokenizer and probing a processor take far longer than one call, so both are kept."""
    size = len(tokenizer) if hasattr(tokenizer, "__len__") else 0  # It changes when tokens are added.
    identity = id(tokenizer), id(image_processor), size, getattr(tokenizer, "pad_token", None)
    return _cached_context(_Pair(identity, (tokenizer, image_processor)))


@lru_cache(maxsize=8)
def _cached_context(pair: _Pair) -> TaskContext:
    return TaskContext(*pair.parts)
