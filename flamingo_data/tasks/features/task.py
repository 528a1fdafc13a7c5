"""Stored latents and text embeddings as a model trains on them: sampled, scaled, and with captions dropped."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from flamingo_data.common.model_folders import dtype_name
from flamingo_data.descriptions import Row
from flamingo_data.errors import BadSample, Skip
from flamingo_data.task import Sample, Task
from flamingo_data.tasks.features import nemo, stored
from flamingo_data.tasks.features.batching import EncodedClip, collate_clips, describe_row
from flamingo_data.text.embedding import MOST_TOKENS

# Each number of a batch, and its names in the metadata, which are mostly NeMo's.
_NUMBERS = {
    "height": ("height", "image_height"),
    "width": ("width", "image_width"),
    "num_frames": ("num_frames",),
    "fps": ("framerate",),
    "true_fps": ("true_fps",),
    "aesthetic_score": ("aesthetic_score",),
}
_AGAIN = "or prepare them again, into a new folder"
_ADVICE = {
    "pickle_not_allowed": "These shards are NeMo's pickles. If you trust their origin, set the task's allow_pickle.",
    "no_features": "These shards hold no features. Write some from them with 'flamingo-data prepare'.",
    "unknown_format": "If a newer flamingo_data wrote these shards, upgrade this one.",
    "no_scaling": f"Remove scale_latents and scale in the training step, {_AGAIN}, with a diffusers autoencoder.",
    "no_variance": f"Remove sample_latents, {_AGAIN}, with 'variance: true' in visual_encoder.",
    "no_empty_prompt": f"Remove cfg, {_AGAIN}.",
    "no_bucket": "List the resolutions and frame counts of prepare's clips.buckets, or give one batch size for all.",
}


@dataclass(eq=False)
class FeaturesTask(Task):
    """Reads what `flamingo-data prepare` wrote, and with `allow_pickle` what NeMo did."""

    scale_latents: bool
    sample_latents: bool
    cfg: float
    max_length: int | None
    dtype: torch.dtype | None
    max_magnitude: float | None
    allow_pickle: bool

    samples_per_job = 2

    def prepare(self, sample: Sample) -> EncodedClip:
        features = self.unpack(sample)
        max_length = self._padded_length(features)
        if features.text_embedding is not None and len(features.text_embedding) > max_length:
            sample.note("text_truncated")
        latent = self._converted(self._latent(features, sample), features.latent.dtype)
        caption, text = self._prompt(features, sample)
        text = None if text is None else self._converted(text[:max_length], text.dtype)
        stored.check_values(stored.Features(latent, text, max_length, features.metadata), self.max_magnitude)
        numbers = {name: _number(features.metadata, names) for name, names in _NUMBERS.items()}
        if latent.shape[1] == 1 and math.isnan(numbers["num_frames"]):
            numbers["num_frames"] = 1
        return EncodedClip(sample.key, latent, text, max_length, caption, numbers)

    def unpack(self, sample: Sample) -> stored.Features:
        if stored.SUFFIX in sample or not nemo.is_nemo(sample):
            sample.find([stored.SUFFIX], "no_features")
            return stored.unpack(sample)
        if not self.allow_pickle:
            raise Skip("pickle_not_allowed", "it is in NeMo's layout, whose arrays are pickles")
        return nemo.unpack(sample)

    def _padded_length(self, features: stored.Features) -> int:
        if self.max_length is None and features.max_length > MOST_TOKENS:
            raise BadSample("bad_text_length", f"it pads past {MOST_TOKENS:,} rows; set the task's max_length")
        if features.metadata.get("mask_padding") is False and self.max_length not in (None, features.max_length):
            detail = f"its text was embedded with padding to {features.max_length} rows; remove the task's max_length"
            raise BadSample("bad_text_length", detail)
        return self.max_length or features.max_length

    def _latent(self, features: stored.Features, sample: Sample) -> torch.Tensor:
        latent = features.latent
        if self.sample_latents:
            std = _needed(features.posterior_std, "no_variance", "sample_latents")
            if sample.training:
                generator = torch.Generator().manual_seed(int(sample.random("latent_noise") * 2**53))
                noise = torch.randn(latent.shape, generator=generator, dtype=torch.float32, device="cpu")
                latent = latent.float() + std.float() * noise
        if self.scale_latents:
            shift, scale = _needed(features.scaling, "no_scaling", "scale_latents").float()[..., None, None]
            latent = (latent.float() - shift) * scale
        return latent

    def _prompt(self, features: stored.Features, sample: Sample) -> tuple[str, torch.Tensor | None]:
        if self.cfg:
            is_alone = features.text_embedding is None
            empty = None if is_alone else _needed(features.empty_embedding, "no_empty_prompt", "cfg")
            if sample.chance(self.cfg, "caption_dropout"):
                return "", empty
        caption = features.metadata.get("text")
        return caption if isinstance(caption, str) else "", features.text_embedding

    def _converted(self, array: torch.Tensor, as_stored: torch.dtype) -> torch.Tensor:
        # torch can store 8-bit floats, but not compute with them.
        array = array.to(self.dtype or (as_stored if as_stored.itemsize > 1 else torch.bfloat16)).contiguous()
        # A slice would take all of its tensor along to another process.
        return array.clone() if array.untyped_storage().nbytes() > array.nbytes else array

    def collate(self, examples: list[EncodedClip]) -> dict[str, Any]:
        return collate_clips(examples)

    def describe(self, batch: Any) -> list[Row] | None:
        is_ours = type(self).collate is FeaturesTask.collate  # A subclass may make batches of another form.
        return [describe_row(batch, row) for row in range(len(batch["keys"]))] if is_ours else None

    def options(self) -> dict[str, Any]:
        return {
            "type": "features",
            "max_length": self.max_length,
            "dtype": self.dtype and dtype_name(self.dtype),
            "max_magnitude": self.max_magnitude,
            "allow_pickle": self.allow_pickle,
            **{name: value for name in ("scale_latents", "sample_latents", "cfg") if (value := getattr(self, name))},
        }

    def advice(self, skipped: Mapping[str, int]) -> str:
        return next((advice for reason, advice in _ADVICE.items() if reason in skipped), "")


def _needed(array: torch.Tensor | None, reason: str, option: str) -> torch.Tensor:
    if array is None:
        raise BadSample(reason, f"it was stored without what the task's {option} needs")
    return array


def _number(metadata: Mapping[str, Any], names: Sequence[str]) -> float:
    """NaN where the shard does not say."""
    values = (metadata[name] for name in names if name in metadata)
    return float(next((value for value in values if type(value) in (int, float) and abs(value) < 1e38), math.nan))
