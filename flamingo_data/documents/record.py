"""A sample's members and the fields of its JSON, with a note of those that a reader has taken."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from flamingo_data.common.media_types import IMAGE, VIDEO, kind_of_suffix
from flamingo_data.documents.vocabulary import RENAMEABLE
from flamingo_data.errors import Skip
from flamingo_data.sample import Sample
from flamingo_data.sources.rows.cells import structured
from flamingo_data.sources.vocabulary import IMAGE_FIELDS, VIDEO_FIELDS
from flamingo_data.text.parsing import parse_json

_FIELDS_OF_KINDS = {IMAGE: IMAGE_FIELDS, VIDEO: VIDEO_FIELDS}


class JsonFields:
    """An object of the JSON: the record, a turn or a part. Names are in lower case, and ignored ones are absent."""

    def __init__(self, values: Any, ignored: frozenset[str]) -> None:
        values = values if isinstance(values, dict) else {}
        if ignored or not "".join(values).islower():
            names = {name: name if name.lower() in values else name.lower() for name in values}
            values = {names[name]: value for name, value in values.items() if name.lower() not in ignored}
        self.values: dict[str, Any] = values
        self.used: set[str] = set()

    def name_of(self, *names: str) -> str | None:
        """The first that has a value. Tables give every row every field, so null and NaN stand for none."""
        for name in names:
            if (value := self.values.get(name)) is not None and value == value:
                return name
        return None

    def peek(self, *names: str) -> Any:
        return self.values.get(self.name_of(*names) or "")

    def take(self, *names: str) -> Any:
        """The value of the first that has one, which then counts as used."""
        if (name := self.name_of(*names)) is None:
            return None
        self.used.add(name)
        return self.values[name]


class TrackedRecord:
    """What a reader reads. The source's `ignore` has no part in it."""

    def __init__(self, sample: Sample) -> None:
        self.sample, self.limits, self.rules = sample, sample.limits, sample.field_rules
        self._fields: JsonFields | None = None
        self.json: Any = None
        #: The turns and parts that a reader has opened.
        self.nested: list[JsonFields] = []
        self.used_members: set[str] = set()
        self.members = list(sample)
        if self.rules.ignored:
            self.members = list(self._visible_members())

    @property
    def fields(self) -> JsonFields:
        """Of the member `json`, if there is one."""
        if self._fields is None:
            return self.set_json(parse_json(self.sample["json"], self.limits) if "json" in self.members else None)
        return self._fields

    def set_json(self, value: Any) -> JsonFields:
        """For a reader that parses the member itself."""
        self.json, self._fields = value, JsonFields(value, self.rules.ignored)
        if renamed := RENAMEABLE & self.rules.made:  # They are read as text, like the cells of a CSV.
            given = {name: self.sample.text(name) if name in self.sample else None for name in renamed}
            self._fields.values = {**self._fields.values, **given}
        return self._fields

    def open(self, value: Mapping[str, Any]) -> JsonFields:
        """An object inside the JSON, whose fields are then accounted for like the record's."""
        self.nested.append(JsonFields(value, self.rules.ignored))
        return self.nested[-1]

    def find(self, suffixes: Sequence[str]) -> str | None:
        """The first of these members that it has, which then counts as used."""
        for suffix in suffixes:
            if suffix in self.members:
                self.used_members.add(suffix)
                return suffix
        return None

    def lacks(self, suffixes: Sequence[str], reason: str) -> Skip:
        found = ", ".join(f".{suffix}" for suffix in self.members[:8]) or "none"
        return Skip(reason, f"it has no .{' or .'.join(suffixes)} member; its members are {found}")

    def _visible_members(self) -> Iterator[str]:
        """A row's files are members that its fields name, so those go with an ignored field."""
        ignored = {*self.rules.ignored}
        with suppress(Skip):
            if "json" in self.members and "json" not in ignored and self.fields and isinstance(self.json, dict):
                ignored.update(texts_in([value for name, value in self.json.items() if name.lower() in ignored]))
        kinds = {kind for kind, names in _FIELDS_OF_KINDS.items() if "json" not in self.members and ignored & {*names}}
        for suffix in self.members:
            stem = suffix.partition(".")[0]
            is_ignored = suffix in ignored or (stem in ignored and stem not in self.members)
            if suffix in self.rules.made or not (is_ignored or kind_of_suffix(suffix) in kinds):
                yield suffix


def texts_in(value: Any) -> Iterator[str]:
    """Every text in plain data, without the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def unpacked(value: Any) -> Any:
    """Tables often hold a list or an object as its JSON text, or as pandas printed it."""
    return structured(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
