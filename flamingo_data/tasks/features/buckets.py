"""Batches of features whose latents have one shape, so that none is padded."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from flamingo_data.descriptions import Row
from flamingo_data.errors import BadSample, Skip
from flamingo_data.task import BucketedTask, Sample
from flamingo_data.tasks.features import stored
from flamingo_data.tasks.features.batching import EncodedClip
from flamingo_data.tasks.features.task import FeaturesTask


class _BucketedLatent(NamedTuple):
    sample: Sample
    latent_shape: tuple[int, ...]
    batch_size: int


@dataclass(eq=False)
class BucketedFeaturesTask(BucketedTask):
    features: FeaturesTask
    #: One for every shape, or by the resolution and frames that `prepare` recorded.
    batch_sizes: int | dict[str, dict[int, int]]

    samples_per_job = 2

    def prepare(self, sample: Sample) -> _BucketedLatent:
        record = stored.read_record(sample) if stored.SUFFIX in sample else {}
        shape, rows = record.get("latent_shape"), record.get("text_length") if stored.has_text(record) else 0
        if not (isinstance(shape, list) and all(type(number) is int for number in (*shape, rows))):
            features = self.features.unpack(sample)
            record, text = features.metadata, features.text_embedding
            shape, rows = list(features.latent.shape), 0 if text is None else len(text)
        if rows and rows > (self.features.max_length or rows):
            sample.note("text_truncated")  # What `finish` notes is not counted.
        return _BucketedLatent(sample, tuple(shape), self._batch_size(record))

    def _batch_size(self, record: Mapping[str, Any]) -> int:
        if isinstance(self.batch_sizes, int):
            return self.batch_sizes
        resolution, frames = record.get("resolution"), record.get("num_frames")
        if type(resolution) is not str or type(frames) is not int:
            raise Skip("no_bucket", "it was prepared without clips.buckets, so it has no resolution")
        if not (size := self.batch_sizes.get(resolution, {}).get(frames)):
            raise Skip("no_bucket", f"buckets has no batch size for {frames} frames at {resolution}")
        return size

    def bucket(self, unfinished: _BucketedLatent) -> tuple[tuple[int, ...], int]:
        return unfinished.latent_shape, unfinished.batch_size

    def batch_cost(self, unfinished: _BucketedLatent) -> int:
        return math.prod(unfinished.latent_shape) * unfinished.batch_size

    def finish(self, unfinished: _BucketedLatent) -> EncodedClip:
        clip = self.features.prepare(unfinished.sample)
        if clip.latent.shape != unfinished.latent_shape:
            raise BadSample("wrong_shape", f"its latent has shape {list(clip.latent.shape)}, unlike its latent_shape")
        return clip

    def collate(self, examples: list[EncodedClip]) -> dict[str, Any]:
        return self.features.collate(examples)

    def describe(self, batch: Any) -> list[Row] | None:
        return self.features.describe(batch)

    def options(self) -> dict[str, Any]:
        return {**self.features.options(), "buckets": self.batch_sizes}

    def advice(self, skipped: Mapping[str, int]) -> str:
        return self.features.advice(skipped)
