"""Finds a batch's examples among its tokens, gives the tokens their loss weights, and counts them by source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flamingo_data.batch import SampleInBatch, SamplesInBatch
from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stage import Item
from flamingo_data.stream.stats import Stats
from flamingo_data.task import ExampleSize
from flamingo_data.text.labels import IGNORED
from flamingo_data.text.weights import WeightedLabels, has_token_labels

#: Each of an example's n trained tokens weighs n to this power.
_EXPONENTS = {"token": 0.0, "sample": -1.0, "sqrt": -0.5}
_UNKNOWN = ExampleSize(0)


class BatchContents(NamedTuple):
    samples: list[SampleInBatch]
    #: See `BatchInfo.weight`.
    weight: float


@dataclass
class _Sums:
    tokens: int = 0
    images: int = 0
    labels: int = 0
    second_rows: int = 0


def weigh_and_count(batch: Any, rows: Sequence[Item], real_rows: int, spec: LoaderSpec, stats: Stats) -> BatchContents:
    """Add the real rows' tokens to `stats`. If they have weights, replace the batch's `labels`."""
    length = spec.collator.tokens_in_a_row(batch)
    samples, sizes = _locate_samples(rows, length, spec)
    real = [(sample, size) for sample, size in zip(samples, sizes) if sample.row < real_rows and size is not _UNKNOWN]
    trained = _trained(batch)
    counts = _trained_in_each(trained, real, spec.batching.packs)
    sums: defaultdict[int, _Sums] = defaultdict(_Sums)
    for (sample, size), count in zip(real, counts):
        own = sums[sample.source]
        own.tokens += size.tokens + size.in_second_row
        own.images += size.images
        own.labels += count
        own.second_rows += bool(size.in_second_row)
    for source, own in sums.items():
        name = spec.sources[source].name
        stats.by_source["tokens"][name] += own.tokens
        stats.by_source["images"][name] += own.images
        if trained is not None:
            stats.by_source["labels"][name] += own.labels
    if real and length:
        stats.padding_tokens += real_rows * length + sum(own.second_rows * length - own.tokens for own in sums.values())
    if trained is None:
        return BatchContents(samples, real_rows)
    if spec.loss_weighting == "token" and not any(size.weights for _, size in real):
        return BatchContents(samples, int(trained.sum()))
    weights = trained.astype(np.float32)
    for (sample, size), count in zip(real, counts):
        factor = np.asarray(size.weights or 1) * max(count, 1) ** _EXPONENTS[spec.loss_weighting]
        weights[sample.row, sample.start : sample.stop] *= factor
    batch["labels"] = Deferred(_weighted_labels, np.asarray(batch["labels"]), weights)
    return BatchContents(samples, float(weights.sum(dtype=np.float64)))


def _locate_samples(
    rows: Sequence[Item], length: int, spec: LoaderSpec
) -> tuple[list[SampleInBatch], list[ExampleSize]]:
    """A row of `length` tokens holds its examples back to back, from its first token on or up to its last."""
    samples, sizes, task = SamplesInBatch(), [], spec.collator
    for number, row in enumerate(rows):
        stop = 0
        for index, origin in enumerate(row.origins):
            size, record = _UNKNOWN, None
            if not spec.is_dry_run:
                example = row.value[index] if spec.batching.packs else row.value
                size, record = task.example_size(example) or _UNKNOWN, task.example_record(example)
            stop = length if size.ends_row else stop + size.tokens
            sizes.append(size)
            samples.append(
                SampleInBatch(origin.source, origin.shard, origin.key, number, stop - size.tokens, stop, record)
            )
    return samples, sizes


def _trained(batch: Any) -> NDArray[np.bool_] | None:
    if not has_token_labels(batch):
        return None
    trained = np.asarray(batch["labels"]) != IGNORED
    trained[:, :1] = False  # Nothing predicts a first token.
    return trained


def _trained_in_each(
    trained: NDArray[np.bool_] | None, examples: Sequence[tuple[SampleInBatch, ExampleSize]], packs: bool
) -> list[int]:
    if trained is None:
        return [0] * len(examples)
    if packs:
        return [int(np.count_nonzero(trained[sample.row, sample.start : sample.stop])) for sample, _ in examples]
    in_rows = trained.sum(1).tolist()
    return [in_rows[sample.row] for sample, _ in examples]


def _weighted_labels(pool: BufferPool, ids: NDArray[Any], weights: NDArray[np.float32]) -> WeightedLabels:
    return WeightedLabels(pool.copy_of(ids), pool.copy_of(weights))
