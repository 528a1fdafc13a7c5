"""All of `validate`: count each subject's shards, try its task, and plan its epoch."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Callable

from flamingo_data.common.processes import default_workers
from flamingo_data.descriptions import FieldUse
from flamingo_data.documents.survey import unused_content_message
from flamingo_data.errors import ConfigError
from flamingo_data.sources.energon import EnergonSource
from flamingo_data.sources.source import FileSource
from flamingo_data.stores.locations import scheme_of
from flamingo_data.stores.streams import ReadContext
from flamingo_data.tools.validate import size_check
from flamingo_data.tools.validate.cluster import Cluster, EpochPlan, unequal_batches
from flamingo_data.tools.validate.fields import fields_of
from flamingo_data.tools.validate.findings import Trial
from flamingo_data.tools.validate.subjects import Subject, SubjectSource
from flamingo_data.tools.validate.survey import PROBLEM_KINDS, Problem, survey_shards
from flamingo_data.tools.writing.output import unwritten_shards

#: From a title, a total and a unit, to a function that takes the steps just done.
ProgressBar = Callable[[str, int, str], AbstractContextManager[Callable[[int], object]]]


@dataclass
class Report:
    """Everything that `validate` found."""

    shards: int = 0
    samples: int = 0
    bytes: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    layouts: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)
    sizes_written: list[str] = field(default_factory=list)
    plans: list[EpochPlan] = field(default_factory=list)
    #: Of the LAION and the MMC4 loader; None unless both were given.
    equal_batches: bool | None = None
    trials: list[Trial] = field(default_factory=list)
    #: By source. With `--deep`, the trials have them.
    fields: dict[str, FieldUse] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": not self.problems,
            "shards": self.shards,
            "samples": self.samples,
            "bytes": self.bytes,
            **{kind: [each.where for each in self.problems if each.kind == kind] for kind in PROBLEM_KINDS},
            "problems": [problem._asdict() for problem in self.problems],
            "members": dict(self.layouts.most_common()),
            "fields": {source: use._asdict() for source, use in self.fields.items()},
            "plans": [asdict(plan) for plan in self.plans],
            "equal_batches": self.equal_batches,
            "deep": [trial.as_json() for trial in self.trials],
            "sizes_written": self.sizes_written,
            "sizes": self.sizes,
        }


@dataclass
class Validation:
    """The work that the command's flags ask for. `run` does it."""

    progress_bar: ProgressBar
    jobs: int | None = None
    write_sizes: bool = False
    sizes_file: str | None = None
    plans: bool = False
    deep: bool = False
    #: How many samples of each source `deep` tries; None for all.
    sample: int | None = None
    #: The length of the planned run.
    steps: int | None = None

    def run(self, subjects: Sequence[Subject]) -> Report:
        """Two subjects are OpenFlamingo's pair of loaders, LAION's first."""
        self._check_sizes_options([source for subject in subjects for source in subject.sources])
        steps = [(subject, self._cluster(subject), self._trial_run(subject)) for subject in subjects]
        report = Report()
        for subject, cluster, trial_run in steps:
            if subject.is_config and not trial_run:
                _list_fields(subject, report)
            sizes, trial = [self._count(source, subject, report) for source in subject.sources], None
            if trial_run:
                total = sum(min(sum(counts), self.sample or sum(counts)) for counts in sizes)
                with self.progress_bar("Running the task", total, "samples") as advance:
                    trial, problems = trial_run.run(sizes, self.sample, self.jobs or default_workers(), advance)
                report.trials.append(trial)
                report.problems += problems
            if cluster:
                report.plans.append(cluster.plan([sum(counts) for counts in sizes], trial))
                report.problems += _unknown_length(subject)
        if len(report.plans) == 2:
            problem = unequal_batches(*report.plans)
            report.equal_batches = problem is None
            report.problems += [problem] if problem else []
        return report

    def _cluster(self, subject: Subject) -> Cluster | None:
        return Cluster(subject, self.steps) if self.plans and not subject.config.evaluate else None

    def _trial_run(self, subject: Subject) -> Any:
        if not (self.deep and subject.sources):
            return None
        from flamingo_data.tools.validate.trial import TrialRun  # It imports torch.

        return TrialRun(subject)

    def _check_sizes_options(self, sources: list[SubjectSource]) -> None:
        tars = [shards for source in sources if (shards := _plain_files(source))]
        if self.sizes_file and len(tars) != 1:
            raise ConfigError("--sizes-file takes the counts of exactly one source of tars. Validate one at a time.")
        for shards in tars if self.write_sizes else ():
            size_check.check_writable(shards)

    def _count(self, source: SubjectSource, subject: Subject, report: Report) -> list[int]:
        with self.progress_bar("Counting", len(source.shards), "shards") as advance:
            survey = survey_shards(source.shards, workers=self.jobs, limits=subject.config.limits, on_shards=advance)
        report.shards += len(source.shards)
        report.samples += survey.samples
        report.problems += survey.problems
        for count in survey.counts:
            report.sizes[source.shards.label(count.shard)] = count.samples
            report.bytes += count.bytes
            report.layouts.update(count.layouts)
        if shards := _plain_files(source):
            report.problems += _unfinished(shards)
            reading = ReadContext(subject.config.limits)
            patterns = [pattern for each in subject.config.sources for pattern in each.patterns]
            found = size_check.size_problems(shards, survey, reading, patterns)
            # Writing settles wrong counts, but a lost shard is still reported this last time.
            report.problems += [problem for problem in found if not self.write_sizes or problem.kind == "missing"]
            if self.write_sizes:
                report.sizes_written += size_check.write_sizes_beside(shards, survey, reading)
            elif self.sizes_file:
                report.sizes_written.append(size_check.write_sizes_to(self.sizes_file, shards, survey))
        return [count.samples for count in survey.counts]


def _list_fields(subject: Subject, report: Report) -> None:
    for source in subject.sources:
        if use := fields_of(source, subject):
            report.fields[source.name] = use
            if use.unused:
                report.problems.append(Problem("unused_content", source.name, unused_content_message("it", use)))


def _plain_files(source: SubjectSource) -> FileSource | None:
    """Other kinds of source, also those built on tars, keep their counts elsewhere than in `sizes.json`."""
    shards = source.shards
    return shards if isinstance(shards, FileSource) and not isinstance(shards, EnergonSource) else None


def _unfinished(shards: FileSource) -> list[Problem]:
    """Each shard that an interrupted run leaves is whole, so only the folder's records tell."""
    problems = []
    for folder in dict.fromkeys(os.path.dirname(each) for each in shards.locations if scheme_of(each) == "file"):
        with suppress(PermissionError):  # Training needs only the shards, so the records may be private.
            if (names := unwritten_shards(folder)) is not None:
                left = f", with {len(names):,} of its shards to go, first {names[0]}" if names else ""
                detail = f"convert or prepare was interrupted or is still running{left}. Run it again, or wait."
                problems.append(Problem("unfinished", folder, detail))
    return problems


def _unknown_length(subject: Subject) -> list[Problem]:
    """We have counted the samples, but the loader will not: it takes an epoch's length from what is recorded."""
    problems = []
    if subject.is_config and not (
        subject.samples_per_epoch or subject.config.batches_per_epoch or subject.config.is_one_pass
    ):
        for source in subject.sources:
            with suppress(ConfigError):  # A broken sizes.json is already listed.
                if not source.shards.count_samples(ReadContext(subject.config.limits)):
                    detail = "its size is not recorded. Pass --write-sizes, or set batches_per_epoch."
                    problems.append(Problem("no_epoch_length", source.name, detail))
    return problems
