"""Looks at what a task makes of a source's first samples."""

from __future__ import annotations

from collections.abc import Iterator

from flamingo_data.common.limits import Limits
from flamingo_data.descriptions import FieldUse
from flamingo_data.documents.survey import merged_use, surveyed_records, unused_content_message
from flamingo_data.errors import ConfigError
from flamingo_data.stream.running import TaskInput, curate
from flamingo_data.stream.spec import SourceSpec
from flamingo_data.task import Sample, attempt


def survey_fields(source: SourceSpec, limits: Limits) -> FieldUse | None:
    """The fields of the first samples. None if the task keeps no track, or accepts none of them."""
    if not source.task.accounts_for_fields:
        return None
    attempts = (attempt(source.task.field_use, sample, sample) for sample in _first_samples(source, limits))
    return merged_use(uses) if (uses := [each for each in attempts if isinstance(each, FieldUse)]) else None


def refuse_unused_content(source: SourceSpec, limits: Limits) -> FieldUse | None:
    """What `survey_fields` finds, unless that has unused content."""
    if (use := survey_fields(source, limits)) and use.unused:
        raise ConfigError(unused_content_message(source.name, use))
    return use


def _first_samples(source: SourceSpec, limits: Limits) -> Iterator[Sample]:
    for record in surveyed_records(source.shards, limits):
        given = TaskInput(record, source.shards.label(0), record.key)
        if isinstance(sample := curate(source.curation, given, limits, False), Sample):
            yield sample
