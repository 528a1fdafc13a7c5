"""Finds the task that reads a data set, and the `members` and `ignore` that it needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE, VIDEO, kind_of_suffix
from flamingo_data.curation import Curation
from flamingo_data.curation.fields import Field
from flamingo_data.documents.vocabulary import PLAIN
from flamingo_data.errors import Skip
from flamingo_data.sample import Sample
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.tools.inspect.sampling import Glimpse
from flamingo_data.tools.readers import ReaderTrial, best_trial, try_every_reader, try_reader

_SUFFIXES = {IMAGE: "jpg", VIDEO: "mp4"}
_FEWEST_WORDS_OF_PROSE = 2
# Ignoring one field may bring another to light, such as the member that it named.
_ROUNDS_OF_IGNORING = 3
# With these, a reader only says that a record is not of its kind.
_OF_ANOTHER_KIND = frozenset(
    (
        "no_caption",
        "no_image",
        "no_text",
        "no_json",
        "no_conversation",
        "no_pair",
        "unpaired_record",
        "malformed_document",
    )
)
_URLS = (
    "Its media are URLs, which are never fetched. Download them first, with 'flamingo-data convert obelics' for pages "
    "or with img2dataset for pairs."
)


class RecordLayout(NamedTuple):
    trial: ReaderTrial
    #: Guesses, for fields whose names no reader knows.
    members: dict[str, str]
    #: Each field, to the content that it holds.
    ignored: dict[str, str]


class UnknownLayoutError(Exception):
    """Says why no task reads the records."""


def find_layout(glimpse: Glimpse, reopen: Callable[[RowMapping], Glimpse] | None, limits: Limits) -> RecordLayout:
    """Only rows can be reopened, which lets another column hold their files."""
    records, members = glimpse.records, dict[str, str]()
    trial = best_trial(trials := try_every_reader(records, Curation(), limits))
    fields = [_fields_of(record, limits) for record in records if not record.problem]
    shows_media = trial and any(each.content.media for each in trial.accepted)
    if not shows_media and 2 * sum(map(_has_media_url, fields)) >= max(1, len(fields)):
        raise UnknownLayoutError(_URLS)
    if not trial or (trial.use.unused and not shows_media):
        media = _media_guess(fields if reopen else [{name: name for name in each.members} for each in records])
        if media and reopen:
            names = frozenset(media.values())
            records = reopen(
                RowMapping(members=names, files=names, image_suffix="jpg" if "jpg" in media else None)
            ).records
        for guess in filter(None, (media, {**media, **_text_guess(fields)})):
            if found := best_trial(try_every_reader(records, _curation(guess, ()), limits)):
                trial, members = found, guess
                break
    if not trial:
        raise UnknownLayoutError(_why_unknown(trials, glimpse.records, fields))
    ignored: dict[str, str] = {}
    for _ in range(_ROUNDS_OF_IGNORING):
        if not (unused := trial.use.unused):
            break
        ignored.update(unused)
        with suppress(ValueError):  # No config can name a field that has a bracket.
            records = records if members else glimpse.records
            trial = try_reader(trial.task, records, _curation(members, list(ignored)), limits)
    if trial.use.unused or not trial.accepted:
        raise UnknownLayoutError(f"The {trial.task} task can neither use nor ignore {', '.join(map(repr, ignored))}.")
    return RecordLayout(trial, members, ignored)


def _curation(members: Mapping[str, str], ignored: Sequence[str]) -> Curation:
    aliases = {suffix: [Field.parse(name)] for suffix, name in members.items()}
    return Curation(aliases=aliases, ignore=list(map(Field.parse, ignored)))


def _fields_of(record: Record, limits: Limits) -> Mapping[str, Any]:
    with suppress(Skip):
        if isinstance(fields := Sample(record.key, record.read().unpacking(limits), limits=limits).json(), dict):
            return fields
    return {}


def _texts(fields: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    """Those of the fields that a config can name."""
    for each in fields:
        for name, value in each.items():
            if isinstance(value, str) and name and not {"[", "]"} & {*name}:
                yield name, value


def _has_media_url(fields: Mapping[str, Any]) -> bool:
    texts = (item for value in fields.values() for item in (value if isinstance(value, list) else [value]))
    urls = (text for text in texts if isinstance(text, str) and text.startswith(("http://", "https://")))
    return any(kind_of_suffix(url.partition("?")[0]) for url in urls)


def _media_guess(fields: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """The only field that names an image or a video."""
    files = {(name.lower(), kind_of_suffix(text)) for name, text in _texts(fields) if "://" not in text}
    found = [(_SUFFIXES[kind], name) for name, kind in files if kind in _SUFFIXES]
    return dict(found) if len(found) == 1 and found[0][0] != found[0][1] else {}


def _prose_fields(fields: Sequence[Mapping[str, Any]]) -> list[str]:
    counts = Counter(
        name
        for name, text in _texts(fields)
        if name.lower() not in PLAIN and not kind_of_suffix(text) and len(text[:200].split()) >= _FEWEST_WORDS_OF_PROSE
    )
    return [name for name, count in counts.items() if 2 * count > len(fields)]


def _text_guess(fields: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """The only field of prose. Two might be a question and its answer."""
    return {"txt": f"json[{names[0]}]"} if len(names := _prose_fields(fields)) == 1 else {}


def _why_unknown(trials: Sequence[ReaderTrial], records: Sequence[Record], fields: Sequence[Mapping[str, Any]]) -> str:
    if not records:
        return "It has no samples."
    if not fields:
        return f"Its samples cannot be read: {records[0].problem}"
    suffixes = (f".{suffix}" for record in records for suffix in record.members if suffix != "json")
    names = ", ".join(list(dict.fromkeys([*suffixes, *(name for each in fields for name in each)]))[:16])
    nearly = (
        f"The {trial.task} task skips them as {skip.reason}: {skip.detail}."
        for trial in trials
        for skip in trial.skips[:1]
        if skip.reason not in _OF_ANOTHER_KIND
    )
    prose = _prose_fields(fields)
    choice = f"Choose its text with members: {{txt: 'json[{prose[0]}]'}}, or rename" if prose else "Rename"
    return f"No task reads samples of {names or 'no fields'}. " + next(nearly, f"{choice} its fields with map.")
