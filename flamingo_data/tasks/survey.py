"""Looks at what a task makes of a source's first samples, so that an unknown layout is an error on the first day."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice

from flamingo_data.common.limits import MB, Limits
from flamingo_data.descriptions import FieldUse
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.stores.locations import PIPE
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.spec import SourceSpec
from flamingo_data.task import Sample, TaskInput, attempt, curate

_FIRST_SAMPLES, _FIRST_BYTES = 32, MB // 4


def survey_fields(source: SourceSpec, limits: Limits) -> FieldUse | None:
    """The fields of the first samples. None if the task keeps no track, or accepts none of them."""
    if not source.task.accounts_for_fields or source.shards.label(0).startswith(PIPE):  # A pipe may work only once.
        return None
    attempts = (attempt(source.task.field_use, sample, sample) for sample in _first_samples(source, limits))
    if not (uses := [each for each in attempts if isinstance(each, FieldUse)]):
        return None
    used = dict.fromkeys(name for use in uses for name in use.used)
    return FieldUse(
        used=list(used),
        metadata=list(dict.fromkeys(name for use in uses for name in use.metadata if name not in used)),
        ignored=list(dict.fromkeys(name for use in uses for name in use.ignored)),
        unused={name: what for use in uses for name, what in use.unused.items()},
    )


def unused_content_message(name: str, use: FieldUse) -> str:
    found = "; ".join(f"{field!r} holds {what}" for field, what in islice(use.unused.items(), 8))
    return (
        f"The first samples of {name} have content that the task would leave out: {found}. It uses "
        f"{', '.join(use.used[:8])}. To use another field, name it in the source's 'members', as in "
        "members: {jpg: NAME}, or bring it into a known layout with 'map'. To train without it, give the source "
        f"'ignore: [{', '.join(islice(use.unused, 8))}]'."
    )


def refuse_unused_content(source: SourceSpec, limits: Limits) -> FieldUse | None:
    """What `survey_fields` finds, unless that has unused content."""
    if (use := survey_fields(source, limits)) and use.unused:
        raise ConfigError(unused_content_message(source.name, use))
    return use


def _first_samples(source: SourceSpec, limits: Limits) -> Iterator[Sample]:
    shards, room = source.shards.with_every_column(), _FIRST_BYTES
    # Trouble with the shard is counted, or raised, when a lane comes to it.
    with suppress(ShardError), closing(shards.read(0, 0, ReadContext(limits))) as records:
        for record in islice(records, _FIRST_SAMPLES):
            given = TaskInput(record, shards.label(0), record.key)
            if not record.problem and isinstance(sample := curate(source.curation, given, limits, False), Sample):
                yield sample
            if (room := room - record.size) < 0:
                return
