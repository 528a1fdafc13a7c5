"""Encoded clips into padded batches with their masks, and back into rows to show."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from flamingo_data.descriptions import Row, Strip
from flamingo_data.errors import ConfigError
from flamingo_data.media.buffers import BufferPool, Deferred


class EncodedClip(NamedTuple):
    key: str
    latent: torch.Tensor
    text_embedding: torch.Tensor | None
    max_length: int
    text: str
    numbers: dict[str, float]


def collate_clips(examples: list[EncodedClip]) -> dict[str, Any]:
    _check_one_kind(examples)
    latents = [each.latent for each in examples]
    latent_shape = [max(sides) for sides in zip(*(latent.shape for latent in latents))]
    return {
        "latent": _padded(latents, latent_shape),
        "latent_mask": _mask([latent.shape[1:] for latent in latents], latent_shape[1:]),
        **_text_fields(examples),
        **{name: np.array([each.numbers[name] for each in examples], np.float32) for name in examples[0].numbers},
        "text": [each.text for each in examples],
        "keys": [each.key for each in examples],
    }


def _text_fields(examples: list[EncodedClip]) -> dict[str, Any]:
    if not (texts := [each.text_embedding for each in examples if each.text_embedding is not None]):
        return {}
    shape = [max(each.max_length for each in examples), texts[0].shape[1]]
    return {"text_embedding": _padded(texts, shape), "text_mask": _mask([text.shape[:1] for text in texts], shape[:1])}


def describe_row(batch: Mapping[str, Any], row: int) -> Row:
    mask = batch["latent_mask"][row]
    frames, height, width = int(mask[:, 0, 0].sum()), int(mask[0, :, 0].sum()), int(mask[0, 0].sum())
    latent = batch["latent"][row, :, :frames, :height, :width].float()
    shown = latent[: 3 if len(latent) >= 3 else 1]
    numbers = {name: float(batch[name][row]) for name in ("width", "height", "num_frames", "fps")}
    facts = [f"latent {tuple(latent.shape)}"]
    if "text_mask" in batch:
        text_mask = batch["text_mask"][row]
        facts += [f"{int(text_mask.sum()):,} text rows", f"{int((~text_mask).sum()):,} padding"]
    details = [
        f"channels shown: {len(shown)} of {len(latent)}",
        f"mean {latent.mean():.3g}, std {latent.std(correction=0):.3g}",
        *(f"{name} {value:g}" for name, value in numbers.items() if not math.isnan(value)),
    ]
    return Row(batch["keys"][row], [Strip(shown, [True] * frames, None), batch["text"][row]], facts, details)


def _kind(clip: EncodedClip) -> str:
    text = "no text embedding" if clip.text_embedding is None else f"text of width {clip.text_embedding.shape[1]}"
    return f"{clip.latent.shape[0]} latent channels and {text}"


def _check_one_kind(examples: list[EncodedClip]) -> None:
    keys = {_kind(each): each.key for each in examples}
    if len(keys) > 1:
        kinds = [f"{key} has {kind}" for kind, key in keys.items()]
        raise ConfigError(
            f"Features from different encoders cannot share a batch: {kinds[0]}, but {kinds[1]}. "
            "Give each set of shards a loader of its own."
        )


def _mask(shapes: Sequence[Sequence[int]], largest: Sequence[int]) -> NDArray[np.bool_]:
    mask = np.zeros((len(shapes), *largest), bool)
    for row, shape in zip(mask, shapes):
        row[tuple(map(slice, shape))] = True
    return mask


def _padded(arrays: list[torch.Tensor], shape: Sequence[int]) -> Deferred:
    """The arrays cross to the trainer without their padding, and as bytes, because NumPy has no bfloat16."""
    dtype = functools.reduce(torch.promote_types, (array.dtype for array in arrays))
    as_bytes = [array.to(dtype).reshape(-1).view(torch.uint8).view(*array.shape[:-1], -1).numpy() for array in arrays]
    return Deferred(_stack, as_bytes, tuple(shape), dtype)


def _stack(
    pool: BufferPool, as_bytes: list[NDArray[np.uint8]], shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    out = pool.empty((len(as_bytes), *shape), dtype)
    for slot, array in zip(out.view(torch.uint8).numpy(), as_bytes):
        if array.shape != slot.shape:
            slot.fill(0)
        slot[tuple(map(slice, array.shape))] = array
    return out
