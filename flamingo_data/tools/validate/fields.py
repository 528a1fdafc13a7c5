"""What each source's task would do with the fields of its first samples, told without building the task."""

from __future__ import annotations

from flamingo_data.config.sources import TaskConfig
from flamingo_data.descriptions import FieldUse
from flamingo_data.documents import READERS
from flamingo_data.documents.survey import surveyed_records
from flamingo_data.tools.readers import try_reader
from flamingo_data.tools.validate.subjects import Subject, SubjectSource


def fields_of(source: SubjectSource, subject: Subject) -> FieldUse | None:
    """None where only `--deep` can tell: behind a user's code, a list or a table, and for other tasks."""
    keys, limits = source.keys, subject.config.limits
    if not isinstance(task := keys.task or subject.config.task, TaskConfig) or task.type not in tuple(READERS):
        return None
    if keys.runs_code or keys.exclude or keys.include or keys.join or task.given().get("prompts_only"):
        return None
    if not (records := list(surveyed_records(source.shards, limits))):
        return None
    curation = keys.curation(source.shards, limits, None, source.name)
    trial = try_reader(task.type, records, curation, limits, task.given())
    return trial.use if trial.accepted else None
