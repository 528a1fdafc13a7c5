"""The findings of `validate`, worded for people."""

from __future__ import annotations

from collections.abc import Iterator

from flamingo_data.cli._console import counted
from flamingo_data.order.layout import listed
from flamingo_data.tools.validate.cluster import HEAVY_REPETITION, EpochPlan
from flamingo_data.tools.validate.findings import Trial, Yield
from flamingo_data.tools.validate.survey import PROBLEM_KINDS, Problem
from flamingo_data.tools.validate.validation import Report

_LISTED_PROBLEMS = 20
_LISTED_LAYOUTS = 5


def describe(report: Report) -> str:
    """Problems come last, where a terminal leaves them in view."""
    sections = [_counts(report), *map(_trial, report.trials), *map(_plan, report.plans)]
    if report.equal_batches:
        sections.append(iter(["The LAION and MMC4 loaders get equal batch counts."]))
    return "\n\n".join(filter(None, map("\n".join, [*sections, _problems(report.problems)])))


def _counts(report: Report) -> Iterator[str]:
    if report.shards:
        yield f"{counted(report.shards, 'shard')}, {counted(report.samples, 'sample')}, {report.bytes / 1e6:,.1f} MB"
    if sizes := sorted(filter(None, report.sizes.values())):
        yield f"  samples per shard: {sizes[0]:,} to {sizes[-1]:,}, median {sizes[len(sizes) // 2]:,}"
        common = [f"{layout:.80} ({count:,})" for layout, count in report.layouts.most_common(_LISTED_LAYOUTS)]
        yield f"  members: {', '.join(common)}{', ...' if len(report.layouts) > _LISTED_LAYOUTS else ''}"
    yield from (f"  fields of {source}: {'; '.join(use.lines())}" for source, use in report.fields.items())
    yield from (f"  wrote {path}" for path in report.sizes_written)


def _trial(trial: Trial) -> Iterator[str]:
    for found in trial.yields:
        yield from _yield(found)
    if trial.batches:
        shares = ", ".join(f"{share:.1%} of {name.replace('_', ' ')}" for name, share in trial.padding.items())
        batches = f"{trial.batches} real batch{'es' * (trial.batches > 1)} of {trial.samples_per_batch:.4g} samples"
        yield f"Padding in {batches}: {shares or 'they have no masks to tell it by'}"
    if trial.imbalance:
        ratios = ", ".join(f"{ratio:.2f} for {name}" for name, ratio in trial.imbalance.items())
        yield f"A step's busiest rank over the mean, estimated: {ratios}"


def _yield(found: Yield) -> Iterator[str]:
    yield f"Task {found.task} on {found.source}: {found.accepted:,} of {found.samples:,} accepted ({found.share:.1%})"
    for reason, count in sorted(found.stats.skipped.items(), key=lambda item: (-item[1], item[0])):
        case = found.examples[reason]
        where = f"{case['key']} in {case['shard']}: {case['detail']}".removesuffix(": ")
        yield f"  {count:>9,} {count / found.samples:6.1%}  {reason}, first {where}"
    yield from (
        f"  {count:>9,}         {note}, in samples that are kept" for note, count in sorted(found.stats.notes.items())
    )
    yield from (f"  {line}" for line in (found.fields.lines() if found.fields else ()))
    if found.tokens:
        labels = (
            f", of which {found.labels:,} are trained on ({found.labels / found.tokens:.1%})" if found.labels else ""
        )
        yield f"  tokens: {found.tokens:,}{labels}"
    if (lengths := found.lengths) and lengths.counts:
        yield "  length before cutting: " + ", ".join(f"{name} {it:,}" for name, it in lengths.percentiles().items())
        cut = f"{'splits' if lengths.splits else 'cuts'} {lengths.samples_cut:.1%} of the samples"
        yield f"  max_tokens {lengths.max_tokens:,} {cut}; {lengths.tokens_beyond:.1%} of all tokens lie beyond it"
    if tokens := found.tokens_per_image:
        yield "  tokens for each image: {least:,} to {most:,}, mean {mean:,.1f}".format(**tokens)
    if rows := found.thresholds():
        yield "  threshold   yield  images per document"
        for row in rows:
            mark = "  <- in use" if row["threshold"] == found.threshold else ""
            yield f"  {row['threshold']:>9g}  {row['yield']:6.1%}  {row['images_per_document']:.2f}{mark}"


def _plan(plan: EpochPlan) -> Iterator[str]:
    batch = f"batch size {plan.batch_size}" if plan.batch_size else "buckets"
    yield f"An epoch of {plan.loader} on {counted(plan.world_size, 'rank')}, with {batch}"
    if plan.batches_per_rank:
        yield f"  batches per rank: {plan.batches_per_rank:,}"
    if plan.samples_per_epoch is None:
        yield "  samples and passes: they depend on the data; --deep measures them"
    else:
        yield f"  samples: {plan.samples_per_epoch:,}"
        if not (plan.passes_per_epoch or plan.counts_skips):
            yield "  passes: they depend on the data; --deep measures them"
    for source, passes in plan.passes_per_epoch.items():
        caveat = "" if plan.counts_skips else ", more if the task skips samples"
        yield f"  passes over {source}: {passes:,.{2 if passes >= 0.1 else 4}f}{caveat}"
    for source, passes in plan.passes_per_run.items():
        yield f"  passes over {source} in {plan.steps:,} steps: {passes:,.2f}"
    for source in plan.heavily_repeated:
        yield f"  warning: {source} is repeated over {HEAVY_REPETITION} times. Lower its weight, or add data."
    yield f"  lanes: {plan.lanes:,}, so it can resume on world sizes {listed(plan.resume_world_sizes)}"
    yield "  with on_change: continue, it can on any"
    if plan.batch_size:
        yield f"  steps stay the same there with a global batch of {plan.batch_size * plan.world_size:,}"
    for source, shards in plan.fewer_shards_than_lanes.items():
        few = f"{counted(shards, 'shard')}, fewer than lanes"
        yield f"  note: {source} has {few}, so each is read by several, and whole if it is piped or gzipped"


def _problems(problems: list[Problem]) -> Iterator[str]:
    for kind in dict.fromkeys([*PROBLEM_KINDS, *(problem.kind for problem in problems)]):
        if some := [problem for problem in problems if problem.kind == kind]:
            yield f"{kind} ({len(some):,}):"
            yield from (f"  {problem.where}: {problem.detail}" for problem in some[:_LISTED_PROBLEMS])
            if len(some) > _LISTED_PROBLEMS:
                yield f"  and {len(some) - _LISTED_PROBLEMS:,} more, which --json lists"
            if kind == "wrong_size":
                yield "  If the shards are right, --write-sizes corrects sizes.json."
    yield f"Found {counted(len(problems), 'problem')}." if problems else "Found no problem."
