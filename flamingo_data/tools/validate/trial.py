"""`validate --deep`: each source's yield, and then the padding in the loader's real batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Callable

import torch

from flamingo_data.documents.survey import unused_content_message
from flamingo_data.errors import NoUsableDataError
from flamingo_data.loader import LoaderControl
from flamingo_data.order.layout import Layout
from flamingo_data.task import Task
from flamingo_data.tasks.survey import survey_fields
from flamingo_data.tools.loaders import trial_loader, without_warnings
from flamingo_data.tools.validate.findings import Trial
from flamingo_data.tools.validate.imbalance import estimate_imbalance
from flamingo_data.tools.validate.subjects import Subject
from flamingo_data.tools.validate.survey import Problem
from flamingo_data.tools.validate.yields import measure_yield, select

_MOST_BATCHES = 32
_TASK_ERROR = "task_error"


class TrialRun:
    """Runs a subject's tasks on its samples, and takes a few real batches.

    Making one builds the loader, so that a mistake in its settings shows before any shard is counted.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject, self._loader = subject, trial_loader(subject)
        self._spec = LoaderControl(self._loader).spec

    def run(
        self, sizes: Sequence[Sequence[int]], most: int | None, threads: int, on_samples: Callable[[int], object]
    ) -> tuple[Trial, list[Problem]]:
        """`sizes` holds the samples in each shard of each source. `most` is for each source."""
        trial, problems = Trial(self._subject.name, []), []
        for source, counts in zip(self._spec.sources, sizes):
            selection = select(counts, most, self._spec.seed)
            found = measure_yield(source, self._spec, selection, threads, on_samples)
            trial.yields.append(found)
            found.fields = survey_fields(source, self._spec.limits)
            if found.fields and found.fields.unused:
                problems.append(Problem("unused_content", source.name, unused_content_message("it", found.fields)))
            elif not found.accepted:
                detail = f"none of {found.samples:,} samples was accepted. {source.task.advice(found.stats.skipped)}"
                problems.append(Problem("nothing_usable", source.name, detail.strip()))
            if (failures := found.stats.skipped[_TASK_ERROR]) and self._subject.config.on_task_error != "skip":
                detail = f"the task fails on {failures:,} samples, each of which would stop training"
                problems.append(Problem(_TASK_ERROR, source.name, detail))
        if all(found.accepted for found in trial.yields):
            if self._subject.config.is_one_pass and len(sizes) > 1:
                self._mix_as_a_pass([sum(counts) * found.share for counts, found in zip(sizes, trial.yields)])
            try:
                self._measure_batches(trial)
                self._estimate_imbalance(trial)
            except NoUsableDataError as error:
                problems.append(Problem("nothing_usable", self._subject.name, str(error)))
        return trial, problems

    def _mix_as_a_pass(self, usable: Sequence[float]) -> None:
        control = LoaderControl(self._loader)
        sources = [source for source in control.config.sources if source.peak_weight]
        given = zip(sources, self._subject.sources, usable)
        control.reconfigure(
            sources=[
                keys.model_copy(update={"name": own.name, "weight": count * own.keys.repeat})
                for keys, own, count in given
            ]
        )

    def _estimate_imbalance(self, trial: Trial) -> None:
        control, planned = LoaderControl(self._loader), self._subject.config
        if not planned.evaluate:
            layout = Layout.chosen(planned.lanes, 0, planned.world_size or 1, control.layout.batch_size)
            trial.imbalance = estimate_imbalance(control, layout, sum(found.accepted for found in trial.yields))

    def _measure_batches(self, trial: Trial) -> None:
        accepted = sum(found.accepted for found in trial.yields)
        used: Counter[str] = Counter()
        room: Counter[str] = Counter()
        with self._loader, without_warnings():  # The report has the bad samples already.
            for batch in islice(self._loader, _MOST_BATCHES):
                for name, filled, size in _fillings(batch, self._spec.collator):
                    used[name] += filled
                    room[name] += size
                if self._loader.stats()["delivered"] >= accepted:
                    break
        stats = self._loader.stats()
        trial.batches, trial.samples_per_batch = stats["batches"], stats["delivered"] / stats["batches"]
        tokens = (stats["delivered_by_source"].get(each.source, 0) * each.tokens_per_sample for each in trial.yields)
        trial.tokens_per_batch = sum(tokens) / trial.batches
        trial.padding = {name: 1 - used[name] / size for name, size in room.items() if size}


def _fillings(batch: Any, task: Task) -> Iterator[tuple[str, int, int]]:
    """For each padded part of a batch, its name, how much of it is real, and its size."""
    if not isinstance(batch, Mapping):
        return
    for name, value in batch.items():
        if str(name).endswith("_mask") and name != "completion_mask":
            for mask in value if isinstance(value, list) else [value]:
                if isinstance(mask, torch.Tensor):
                    part = "tokens" if name == "attention_mask" else name.removesuffix("_mask")
                    yield part, int(mask.count_nonzero()), mask.numel()
    ids = batch.get("input_ids")
    if isinstance(ids, torch.Tensor) and "attention_mask" not in batch and (rows := task.describe(batch)):
        yield "tokens", ids.numel() - sum(row.padding for row in rows), ids.numel()
    images, counts = batch.get("images"), batch.get("num_images")
    if isinstance(images, torch.Tensor) and isinstance(counts, torch.Tensor):
        yield "image_slots", int(counts.sum()), images.shape[0] * images.shape[1]
