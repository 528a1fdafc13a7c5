"""Runs a task on records: curates each, prepares it, and applies `on_task_error`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.curation import Curation
from flamingo_data.errors import BadSample, FlamingoDataError, Skip, TaskError
from flamingo_data.sample import Part, Sample
from flamingo_data.sources.records import Record
from flamingo_data.task import BucketedTask, PackableTask, Planned, Task, attempt, outcome_of


class TaskInput(NamedTuple):
    record: Record
    #: The label of its shard.
    shard: str
    #: What its sample's random draws depend on.
    random_key: str
    part: Part | None = None


class Result(NamedTuple):
    #: An example, a `Skip`, or a `FlamingoDataError` to raise.
    value: Any
    notes: Sequence[str] = ()
    bytes_read: int = 0


def run_task(
    task: Task,
    inputs: Sequence[TaskInput],
    *,
    curation: Curation,
    limits: Limits,
    training: bool,
    skip_errors: bool,
) -> list[Result]:
    """What `task.prepare` makes of each record that `curation` leaves."""
    curated = [each.record.problem or curate(curation, each, limits, training) for each in inputs]
    examples = iter(task.prepare_all([sample for sample in curated if isinstance(sample, Sample)]))
    results = []
    for (record, _, _, _), sample in zip(inputs, curated):
        value, notes = (next(examples), sample.notes) if isinstance(sample, Sample) else (sample, ())
        if type(value) is Planned:  # It may keep its whole record.
            value = value._replace(held_bytes=max(value.held_bytes, record.size))
        results.append(Result(_apply_error_policy(value, skip_errors), notes, 0 if record.problem else record.size))
    return results


def curate(curation: Curation, given: TaskInput, limits: Limits, training: bool) -> Any:
    """The sample for the task, or a `Skip`, or an error to raise."""
    record, shard, random_key, part = given
    sample = Sample(record.key, {}, shard=shard, limits=limits, training=training, random_key=random_key)
    sample.field_rules = curation.field_rules
    try:
        sample._members = curation.apply(record, limits, sample.random if training else None)
    except Exception as error:
        return outcome_of(error, sample, "Reading")
    result: Any = sample
    if curation.filter is not None:
        result = attempt(partial(_filtered, curation.filter), sample, sample, "The source's filter")
    if curation.map is not None and isinstance(result, Sample):
        result = attempt(partial(_mapped, curation.map), result, sample, "The source's map")
    if isinstance(result, Sample):
        result.part = part
    return result


def _filtered(keeps: Callable[[Sample], Any], sample: Sample) -> Sample | Skip:
    verdict = keeps(sample)
    return verdict if isinstance(verdict, Skip) else sample if verdict else Skip("filter")


def _mapped(change: Callable[[Sample], Any], sample: Sample) -> Sample | Skip:
    if not isinstance(changed := change(sample), (Sample, Skip)):
        raise TypeError(f"it returned {changed!r:.40}; return the sample, sample.replace(...) or Skip('reason')")
    return changed


def finish_example(task: Task, unfinished: Any, *, key: str, shard: str, skip_errors: bool) -> Result:
    """Do what `run_task` has left, if anything. The notes are those that decoding has added."""
    if isinstance(task, PackableTask) and isinstance(unfinished, Planned):
        finish: Callable[[Any], Any] = task.finish_planned
    elif isinstance(task, BucketedTask) and not isinstance(unfinished, (Skip, FlamingoDataError)):
        finish = task.finish
    else:
        return Result(unfinished)
    sample = Sample(key, {}, shard=shard)
    return Result(_apply_error_policy(attempt(finish, unfinished, sample), skip_errors), sample.notes)


def _apply_error_policy(value: Any, skip_errors: bool) -> Any:
    if skip_errors and isinstance(value, TaskError):
        return BadSample("task_error", f"{type(value.__cause__).__name__}: {value.__cause__}")
    return value
