"""Batches of stored latents and text embeddings, padded, with their masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Optional

import numpy as np
import torch
from numpy.typing import NDArray

from flamingo_data.checkpoints import dtype_name, float_dtype
from flamingo_data.checks import Count, Flag, Positive, checked
from flamingo_data.descriptions import Row, Strip
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.task import Sample, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.features import nemo, stored
from flamingo_data.text.embedding import MOST_TOKENS

# Each number of a batch, and its names in the metadata, which are NeMo's.
_NUMBERS = {
    "height": ("height", "image_height"),
    "width": ("width", "image_width"),
    "num_frames": ("num_frames",),
    "fps": ("framerate",),
    "aesthetic_score": ("aesthetic_score",),
}
_ADVICE = {
    "pickle_not_allowed": "These shards are NeMo's pickles. If you trust their origin, set the task's allow_pickle.",
    "no_features": "These shards hold no features. Write some from them with 'flamingo-data prepare'.",
    "unknown_format": "If a newer flamingo_data wrote these shards, upgrade this one.",
}


class EncodedClip(NamedTuple):
    key: str
    latent: torch.Tensor
    text_embedding: torch.Tensor
    max_length: int
    text: str
    numbers: dict[str, float]


class FeaturesTask(Task):
    """Reads what `flamingo-data prepare` wrote, and with `allow_pickle` what NeMo did."""

    samples_per_job = 2

    @checked
    def __init__(
        self,
        context: TaskContext,
        *,
        max_length: Optional[Count] = None,
        dtype: Any = None,
        max_magnitude: Optional[Positive] = 1000.0,
        allow_pickle: Flag = False,
    ) -> None:
        stored.safetensors()
        self.max_length, self.max_magnitude, self.allow_pickle = max_length, max_magnitude, allow_pickle
        self.dtype = None if dtype is None else float_dtype("dtype", dtype)

    def prepare(self, sample: Sample) -> EncodedClip:
        features = self._unpack(sample)
        if self.max_length is None and features.max_length > MOST_TOKENS:
            raise BadSample("bad_text_length", f"it pads past {MOST_TOKENS:,} rows; set the task's max_length")
        max_length = self.max_length or features.max_length
        if len(features.text_embedding) > max_length:
            sample.note("text_truncated")
        latent, text = self._converted(features.latent), self._converted(features.text_embedding[:max_length])
        stored.check_values(stored.Features(latent, text, max_length, features.metadata), self.max_magnitude)
        caption = features.metadata.get("text")
        numbers = {name: _number(features.metadata, names) for name, names in _NUMBERS.items()}
        if latent.shape[1] == 1 and math.isnan(numbers["num_frames"]):
            numbers["num_frames"] = 1
        return EncodedClip(sample.key, latent, text, max_length, caption if isinstance(caption, str) else "", numbers)

    def _unpack(self, sample: Sample) -> stored.Features:
        if stored.SUFFIX in sample or not nemo.is_nemo(sample):
            sample.find([stored.SUFFIX], "no_features")
            return stored.unpack(sample)
        if not self.allow_pickle:
            raise Skip("pickle_not_allowed", "it is in NeMo's layout, whose arrays are pickles")
        return nemo.unpack(sample)

    def _converted(self, array: torch.Tensor) -> torch.Tensor:
        # torch can store 8-bit floats, but not compute with them.
        array = array.to(self.dtype or (array.dtype if array.dtype.itemsize > 1 else torch.bfloat16)).contiguous()
        # A slice would take all of its tensor along to another process.
        return array.clone() if array.untyped_storage().nbytes() > array.nbytes else array

    def collate(self, examples: list[EncodedClip]) -> dict[str, Any]:
        _check_one_kind(examples)
        latents, texts = [each.latent for each in examples], [each.text_embedding for each in examples]
        latent_shape = [max(sides) for sides in zip(*(latent.shape for latent in latents))]
        text_shape = [max(each.max_length for each in examples), texts[0].shape[1]]
        return {
            "latent": _padded(latents, latent_shape),
            "latent_mask": _mask([latent.shape[1:] for latent in latents], latent_shape[1:]),
            "text_embedding": _padded(texts, text_shape),
            "text_mask": _mask([text.shape[:1] for text in texts], text_shape[:1]),
            **{name: np.array([each.numbers[name] for each in examples], np.float32) for name in _NUMBERS},
            "text": [each.text for each in examples],
            "keys": [each.key for each in examples],
        }

    def describe(self, batch: Any) -> list[Row] | None:
        is_ours = type(self).collate is FeaturesTask.collate  # A subclass may make batches of another form.
        return [_describe_row(batch, row) for row in range(len(batch["keys"]))] if is_ours else None

    def options(self) -> dict[str, Any]:
        return {
            "type": "features",
            "max_length": self.max_length,
            "dtype": self.dtype and dtype_name(self.dtype),
            "max_magnitude": self.max_magnitude,
            "allow_pickle": self.allow_pickle,
        }

    def advice(self, skipped: Mapping[str, int]) -> str:
        return next((advice for reason, advice in _ADVICE.items() if reason in skipped), "")


def _number(metadata: Mapping[str, Any], names: Sequence[str]) -> float:
    """NaN where the shard does not say."""
    values = (metadata[name] for name in names if name in metadata)
    return float(next((value for value in values if type(value) in (int, float) and abs(value) < 1e38), math.nan))


def _describe_row(batch: Mapping[str, Any], row: int) -> Row:
    mask, text_mask = batch["latent_mask"][row], batch["text_mask"][row]
    frames, height, width = int(mask[:, 0, 0].sum()), int(mask[0, :, 0].sum()), int(mask[0, 0].sum())
    latent, text_rows = batch["latent"][row, :, :frames, :height, :width].float(), int(text_mask.sum())
    shown = latent[: 3 if len(latent) >= 3 else 1]
    numbers = {name: float(batch[name][row]) for name in ("width", "height", "num_frames", "fps")}
    facts = [f"latent {tuple(latent.shape)}", f"{text_rows:,} text rows", f"{len(text_mask) - text_rows:,} padding"]
    details = [
        f"channels shown: {len(shown)} of {len(latent)}",
        f"mean {latent.mean():.3g}, std {latent.std(correction=0):.3g}",
        *(f"{name} {value:g}" for name, value in numbers.items() if not math.isnan(value)),
    ]
    return Row(batch["keys"][row], [Strip(shown, [True] * frames, None), batch["text"][row]], facts, details)


def _check_one_kind(examples: list[EncodedClip]) -> None:
    keys = {(each.latent.shape[0], each.text_embedding.shape[1]): each.key for each in examples}
    if len(keys) > 1:
        kinds = [f"{key} has {kind[0]} latent channels and text of width {kind[1]}" for kind, key in keys.items()]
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
