"""What an epoch comes to on a given cluster, by the loader's own arithmetic."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flamingo_data.errors import ConfigError
from flamingo_data.integrations.openflamingo.counts import count_batches
from flamingo_data.order.layout import Layout, divisors
from flamingo_data.order.mixing import Weight, mean_shares
from flamingo_data.tools.validate.findings import Trial
from flamingo_data.tools.validate.subjects import Subject
from flamingo_data.tools.validate.survey import Problem

HEAVY_REPETITION = 4


@dataclass(frozen=True)
class EpochPlan:
    """What one loader's epoch comes to. These are the fields of `plans` in the JSON report."""

    loader: str
    world_size: int
    #: None with buckets, which have their own.
    batch_size: int | None
    lanes: int
    batches_per_rank: int
    #: None where packing or buckets decide it, unless a trial has measured that.
    samples_per_epoch: int | None
    #: By source.
    passes_per_epoch: dict[str, float]
    #: Whether the passes hold whatever the task skips.
    counts_skips: bool
    #: Sources whose every shard is read by several lanes, to their number of shards.
    fewer_shards_than_lanes: dict[str, int]
    resume_world_sizes: list[int]
    #: Of the whole run, if its length was given.
    steps: int | None
    passes_per_run: dict[str, float]
    #: The sources that the run, or else one epoch, repeats so often that a model gains little more from them.
    heavily_repeated: list[str]


class Cluster:
    """Works out an epoch's batches, samples and passes for the subject's world size.

    Making one checks the settings, so that a mistake shows before any shard is counted.
    """

    def __init__(self, subject: Subject, steps: int | None = None) -> None:
        config, self._steps = subject.config, steps
        self._subject, self._batches, self._world_size = subject, config.batches_per_epoch, config.world_size or 1
        if config.batch_size is None and not config.has_buckets:
            raise ConfigError(f"The plan for {subject.name} needs its batch size. Pass --batch-size.")
        self._batch_size = None if config.has_buckets else config.batch_size
        self._lanes = Layout.chosen(config.lanes, 0, self._world_size, self._batch_size).lanes
        self._rows_are_samples = not (config.has_buckets or config.packs)
        if not self._rows_are_samples and (subject.samples_per_epoch or not (self._batches or config.is_one_pass)):
            raise ConfigError(f"With packing or buckets, {subject.name} must give an epoch as batches_per_epoch.")

    def plan(self, samples: Sequence[int], trial: Trial | None) -> EpochPlan:
        """`samples` holds each source's count."""
        subject, batches = self._subject, self._batches
        usable = [count * each.share for count, each in zip(samples, trial.yields)] if trial else samples
        per_batch = self._batch_size if self._rows_are_samples else trial and trial.samples_per_batch
        repeats = [source.keys.repeat for source in subject.sources]
        is_whole = subject.config.is_one_pass and not subject.samples_per_epoch
        in_a_pass = [count * repeat for count, repeat in zip(usable, repeats)]
        if is_whole:
            batches = math.ceil(round(sum(in_a_pass)) / per_batch / self._world_size) if per_batch else 0
        elif subject.samples_per_epoch or not batches:
            workers = 1 if subject.is_config else subject.config.workers
            wanted = subject.samples_per_epoch or sum(samples)
            batches = count_batches(wanted, self._batch_size or 1, self._world_size, workers)
        per_epoch = round(batches * self._world_size * per_batch) if per_batch else None

        def passes(steps: int | None) -> dict[str, float]:
            if is_whole:  # The filler of an epoch's last batch is no pass over anything.
                epochs = 1 if steps == batches else steps / batches if steps and batches else 0
                return {source.name: epochs * repeat for source, repeat in zip(subject.sources, repeats) if epochs}
            if not (steps and per_batch and any(usable)):
                return {}
            rates = self._samples_a_step(steps, per_batch, in_a_pass, trial)
            given = (rate * steps * self._world_size for rate in rates)
            return {source.name: n / count for source, n, count in zip(subject.sources, given, usable) if count}

        per_run = passes(self._steps) or passes(batches)
        return EpochPlan(
            loader=subject.name,
            world_size=self._world_size,
            batch_size=self._batch_size,
            lanes=self._lanes,
            batches_per_rank=batches,
            samples_per_epoch=round(sum(in_a_pass)) if is_whole else per_epoch,
            passes_per_epoch=passes(batches),
            counts_skips=trial is not None or is_whole,
            fewer_shards_than_lanes={s.name: len(s.shards) for s in subject.sources if len(s.shards) < self._lanes},
            resume_world_sizes=divisors(self._lanes),
            steps=self._steps,
            passes_per_run=passes(self._steps),
            heavily_repeated=[name for name, count in per_run.items() if count > HEAVY_REPETITION],
        )

    def _samples_a_step(
        self, steps: int, per_batch: float, in_a_pass: Sequence[float], trial: Trial | None
    ) -> list[float]:
        """Of each source, in the mean. None are known if that takes the samples' tokens and there was no trial."""
        config, by_tokens = self._subject.config, self._subject.config.mix_by == "tokens"
        weights: Sequence[Weight] = in_a_pass if config.is_one_pass else [each.weight for each in self._subject.sources]
        if not (trial and trial.batches):
            return [] if by_tokens else [part * per_batch for part in mean_shares(weights, steps)]
        lengths = [each.tokens_per_sample for each in trial.yields]
        # A packed batch holds so many tokens whatever the mixture, and any other so many samples.
        sizes, room = (lengths, trial.tokens_per_batch) if config.packs else ([1.0] * len(lengths), per_batch)
        scales = (size / length if by_tokens else size for size, length in zip(sizes, lengths))
        return [part * room / size for part, size in zip(mean_shares([*map(_scaled, weights, scales)], steps), sizes)]


def _scaled(weight: Weight, scale: float) -> Weight:
    return {step: each * scale for step, each in weight.items()} if isinstance(weight, Mapping) else weight * scale


def unequal_batches(laion: EpochPlan, mmc4: EpochPlan) -> Problem | None:
    if laion.batches_per_rank == mmc4.batches_per_rank:
        return None
    fitting = mmc4.batches_per_rank * laion.world_size * (laion.batch_size or 1)
    detail = (
        f"OpenFlamingo needs equal batch counts, but they are {laion.batches_per_rank:,} and "
        f"{mmc4.batches_per_rank:,}. --train_num_samples_laion {fitting} would match MMC4's."
    )
    return Problem("unequal_batches", f"{laion.loader} and {mmc4.loader}", detail)
