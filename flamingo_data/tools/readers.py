"""Tries the tasks' own readers on records, with no tokenizer, no torch, and no file of theirs fetched."""

from __future__ import annotations

import io
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from PIL import Image

from flamingo_data.common import checks
from flamingo_data.common.limits import Limits
from flamingo_data.curation import Curation
from flamingo_data.descriptions import FieldUse
from flamingo_data.documents import READERS
from flamingo_data.documents.document import Content
from flamingo_data.documents.reader import Reader
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.documents.survey import merged_use
from flamingo_data.documents.unused import field_use
from flamingo_data.errors import Skip
from flamingo_data.sample import Sample
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.records import Record


class BlankFiles:
    """Takes the place of the files that a row names, which may lie anywhere. Each is a blank image of its own."""

    def __init__(self, files: LooseFiles) -> None:
        self.address_of = files.address_of
        self.addresses: dict[bytes, Any] = {}

    def fetch(self, address: Any) -> bytes:
        image = _any_image() + b"%d" % len(self.addresses)
        self.addresses[image] = address
        return image


class Parsed(NamedTuple):
    """What a reader has made of one record."""

    sample: Sample
    content: Content
    use: FieldUse
    #: None if the record holds its media itself.
    files: BlankFiles | None

    def address(self, number: int) -> Any:
        """Of the file of one of the content's media, or None if the record holds it."""
        if self.files is None:
            return None
        with suppress(Skip):
            return self.files.addresses.get(bytes(self.content.media[number].read()))
        return None


class ReaderTrial(NamedTuple):
    """What one task's reader makes of some records."""

    task: str
    #: For each record.
    results: list[Parsed | Skip]

    @property
    def accepted(self) -> list[Parsed]:
        return [each for each in self.results if isinstance(each, Parsed)]

    @property
    def skips(self) -> list[Skip]:
        return [each for each in self.results if isinstance(each, Skip)]

    @property
    def use(self) -> FieldUse:
        return merged_use([each.use for each in self.accepted])


def try_reader(
    task: str, records: Iterable[Record], curation: Curation, limits: Limits, options: Mapping[str, Any] | None = None
) -> ReaderTrial:
    """`options` are the task's. The curation's functions are not called."""
    reader = _reader(task, options or {})
    return ReaderTrial(task, [_parsed(reader, record, curation, limits) for record in records])


def best_trial(trials: Sequence[ReaderTrial]) -> ReaderTrial | None:
    """The task that suits the records, if any.

    Each record votes for the reader that leaves least of it unused, and then uses most, and then comes first. Since
    one reader may take two kinds of record, each that it accepts counts as well.
    """
    votes: Counter[str] = Counter()
    for results in zip(*(trial.results for trial in trials)):
        uses = {trial.task: each.use for trial, each in zip(trials, results) if isinstance(each, Parsed)}
        if uses:
            votes[min(uses, key=lambda task: (len(uses[task].unused), -len(uses[task].used)))] += 1
    voted = [trial for trial in trials if votes[trial.task]]
    return max(voted, key=lambda trial: votes[trial.task] + len(trial.accepted), default=None)


def try_every_reader(records: Sequence[Record], curation: Curation, limits: Limits) -> list[ReaderTrial]:
    return [try_reader(task, records, curation, limits) for task in READERS]


def _reader(task: str, given: Mapping[str, Any]) -> Reader:
    kind = checks.import_object("task", READERS[task])
    own = {name: value for name, value in given.items() if name in kind.options_model.model_fields}
    options = checks.validate(kind.options_model, own, "task")
    bound = {kind.max_images: sys.maxsize} if isinstance(kind.max_images, str) else {}
    reader: Reader = kind(options.model_copy(update=bound))
    reader.takes_videos = True
    return reader


def _parsed(reader: Reader, record: Record, curation: Curation, limits: Limits) -> Parsed | Skip:
    if record.problem:
        return record.problem
    if files := BlankFiles(record.origin) if isinstance(record.origin, LooseFiles) else None:
        record = Record(record.key, record.offset, record.members, record.size, None, files)
    try:
        sample = Sample(record.key, curation.apply(record, limits), limits=limits, training=False)
        sample.field_rules = curation.field_rules
        content = reader.parse(tracked := TrackedRecord(sample))
        if content.media and (error := content.media[0].error) and all(media.error for media in content.media):
            return error
        return Parsed(sample, content, field_use(tracked, content), files)
    except Skip as skip:
        return skip


@cache
def _any_image() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "PNG")
    return file.getvalue()
