"""Batches of stored latents and text embeddings, padded, with their masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from flamingo_data import checks
from flamingo_data.checkpoints import dtype_name, float_dtype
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


class Example(NamedTuple):
    key: str
    latent: torch.Tensor
    text_embedding: torch.Tensor
    max_length: int
    text: str
    numbers: dict[str, float]


class FeaturesTask(Task):
    """Reads what `flamingo-data prepare` wrote, and with `allow_pickle` what NeMo did."""

    samples_per_job = 2

    def __init__(
        self,
        context: TaskContext,
        *,
        max_length: int | None = None,
        dtype: str | None = None,
        max_magnitude: float | None = 1000,
        allow_pickle: bool = False,
    ) -> None:
        stored.safetensors()
        self.max_length = None if max_length is None else checks.whole_number("max_length", max_length)
        self.dtype = None if dtype is None else float_dtype("dtype", dtype)
        self.max_magnitude = None if max_magnitude is None else checks.positive("max_magnitude", max_magnitude)
        self.allow_pickle = checks.flag("allow_pickle", allow_pickle)

    def prepare(self, sample: Sample) -> Example:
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
        return Example(sample.key, latent, text, max_length, caption if isinstance(caption, str) else "", numbers)

    def _unpack(self, sample: Sample) -> stored.Features:
        if stored.SUFFIX in sample or not nemo.is_nemo(sample):
            sample.member([stored.SUFFIX], "no_features")
            return stored.unpack(sample)
        if not self.allow_pickle:
            raise Skip("pickle_not_allowed", "it is in NeMo's layout, whose arrays are pickles")
        return nemo.unpack(sample)

    def _converted(self, array: torch.Tensor) -> torch.Tensor:
        # torch can store 8-bit floats, but not compute with them.
        return array.to(self.dtype or (array.dtype if array.dtype.itemsize > 1 else torch.bfloat16))

    def collate(self, examples: list[Example]) -> dict[str, Any]:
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

    def options(self) -> dict[str, Any]:
        return {
            "type": "features",
            "max_length": self.max_length,
            "dtype": self.dtype and dtype_name(self.dtype),
            "max_magnitude": self.max_magnitude,
            "allow_pickle": self.allow_pickle,
        }

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "pickle_not_allowed" in skipped:
            return "These shards are NeMo's pickles. If you trust where they came from, set the task's allow_pickle."
        if "no_features" in skipped:
            return "These shards hold no features. Write some from them with 'flamingo-data prepare'."
        if "unknown_format" in skipped:
            return "If a newer flamingo_data wrote these shards, upgrade this one."
        return ""


def _number(metadata: Mapping[str, Any], names: Sequence[str]) -> float:
    """NaN where the shard does not say."""
    values = (metadata[name] for name in names if name in metadata)
    return float(next((value for value in values if type(value) in (int, float) and abs(value) < 1e38), math.nan))


def _check_one_kind(examples: list[Example]) -> None:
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
