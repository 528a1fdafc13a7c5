"""A source's curation, step by step. Each step sees what those before it made of the sample."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, Protocol

import orjson

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import Limits
from flamingo_data.curation.conditions import Condition
from flamingo_data.curation.fields import KEY, Draw, Field, FieldRules, SampleFields
from flamingo_data.curation.index import Index
from flamingo_data.curation.members import rename
from flamingo_data.curation.side_files import as_key
from flamingo_data.errors import BadSample, Skip
from flamingo_data.sources.records import Members, Record

_MOST_SPELLED_OUT = 200


class Step(Protocol):
    def __call__(self, sample: SampleFields) -> None:
        """Raise a `Skip`, or change `sample.members`, or neither."""


@dataclass(frozen=True)
class Lookup:
    """A list or a table, and the field of a sample that is looked for in it."""

    index: Index
    field: Field
    #: Whether a sample without the field, or without a row, goes on.
    keeps_missing: bool = False
    #: The member that a table's row becomes.
    member: str = ""
    #: Whether the user has said that its keys may be unlike all samples'.
    may_match_nothing: bool = False

    def exclude(self, sample: SampleFields) -> None:
        if (key := self._key(sample)) is not None and self.lists(key):
            raise Skip("excluded")

    def lists(self, key: bytes) -> bool:
        """Whether the list has this key. A file's name, such as `002.jpg`, also stands for the sample `002`."""
        if self.index.find(key) is not None:
            return True
        return self.field.member == KEY and any(self.index.find(key + end) is not None for end in self.index.endings)

    def include(self, sample: SampleFields) -> None:
        if (key := self._key(sample)) is not None and self.index.find(key) is None:
            raise Skip("not_included", self._lacks("list", key))

    def join(self, sample: SampleFields) -> None:
        key = self._key(sample)
        row = None if key is None else self.index.find(key)
        if row is None and not self.keeps_missing:
            raise Skip("not_joined", self._lacks("table", key or b""))
        sample.members = sample.members.changed({self.member: row})

    def _lacks(self, kind: str, key: bytes) -> str:
        return f"the {kind} lacks {key.decode(errors='replace')!r:.80}; its keys look like {self.index.example!r}"

    def _key(self, sample: SampleFields) -> bytes | None:
        if (value := sample.get(self.field)) is None:
            if self.keeps_missing:
                return None
            raise sample.missing(self.field)
        if (key := as_key(value)) is None:
            raise BadSample(f"wrong_type:{self.field}", f"it is {value!r:.60}, and a key is text or a whole number")
        return key


@dataclass(frozen=True)
class Curation:
    """It holds no changing state, and can be pickled if its functions can."""

    exclude: Sequence[Lookup] = ()
    include: Sequence[Lookup] = ()
    joins: Sequence[Lookup] = ()
    #: The suffix that the task asks for, to the fields that may stand for it.
    aliases: Mapping[str, Sequence[Field]] = field(default_factory=dict)
    conditions: Sequence[Condition] = ()
    #: The user's functions of a `Sample`, which `run_task` calls after the rest.
    filter: Callable[[Any], Any] | None = None
    map: Callable[[Any], Any] | None = None
    #: What a task's reader passes over.
    ignore: Sequence[Field] = ()
    #: For the suffixes whose field is drawn, the weight of each of their `aliases`.
    weights: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def apply(self, record: Record, limits: Limits, draw: Draw | None = None) -> Members:
        """The members that the record has once it is curated. Raises the `Skip` of one that is removed.

        `draw` chooses among captions. Without it, the first or the heaviest is taken.
        """
        members = record.read().unpacking(limits)
        if not self.steps:
            return members
        sample = SampleFields(record.key, members, limits, draw)
        for step in self.steps:
            step(sample)
        return sample.members

    @functools.cached_property
    def steps(self) -> list[Step]:
        return [step for step, _ in self.steps_and_fields()]

    @functools.cached_property
    def field_rules(self) -> FieldRules:
        read = [each.field for each in (*self.exclude, *self.include, *self.joins)]
        read += [condition.field for condition in self.conditions]
        read += [field for fields in self.aliases.values() for field in fields]
        used = {name.lower() for field in read for name in (field.inner or field).path or [field.member]}
        used.update(self.aliases if self.filter or self.map else ())  # A function may read what `members` makes.
        ignored = {(field.member, *(field.inner or field).path)[-1].lower() for field in self.ignore}
        return FieldRules(frozenset(ignored), frozenset(used), frozenset(self.aliases))

    def steps_and_fields(self) -> Iterator[tuple[Step, Sequence[Field]]]:
        """In order, each with the fields that some sample must have."""
        yield from ((each.exclude, [each.field]) for each in self.exclude)
        yield from ((each.include, [each.field]) for each in self.include)
        yield from ((each.join, [each.field]) for each in self.joins)
        if self.aliases:  # Plain suffixes without weights are alternatives, of which a source may well have only one.
            needed = [f for suffix, fields in self.aliases.items() for f in fields if f.inner or suffix in self.weights]
            yield functools.partial(rename, self.aliases, self.weights), needed
        yield from ((each.check, [each.field]) for each in self.conditions)

    @property
    def members(self) -> dict[str, Any]:
        """As a config has them."""
        names = {suffix: list(map(str, fields)) for suffix, fields in self.aliases.items()}
        return {**names, **{suffix: dict(zip(names[suffix], each)) for suffix, each in self.weights.items()}}

    def fingerprint(self) -> dict[str, Any]:
        """What must not change unnoticed at a resume, as plain data. Most keys are there only if they are set."""
        lookups = {"exclude": self.exclude, "include": self.include, "join": self.joins}
        fields: dict[str, Any] = {
            key: [[each.index.digest, str(each.field), each.keeps_missing, each.member] for each in value]
            for key, value in lookups.items()
        }
        tests = {str(each.field): _brief(each.tests) for each in self.conditions}
        fields.update(filter=tests or _name(self.filter), map=_name(self.map))
        always = {"members": self.members or None, "ignore": sorted(self.field_rules.ignored) or None}
        return {**always, **{key: value for key, value in fields.items() if value}}


def _brief(tests: Mapping[str, Any]) -> Any:
    text = repr(sorted(tests.items()))
    return dict(tests) if len(text) <= _MOST_SPELLED_OUT else digest(text)


def _name(function: Any) -> str | None:
    """The same in every process, which `repr` is not."""
    if isinstance(function, functools.partial):
        arguments = orjson.dumps([function.args, function.keywords], _name, orjson.OPT_NON_STR_KEYS)
        return f"{_name(function.func)}({digest(arguments)})"
    named = function if hasattr(function, "__qualname__") else type(function)
    return None if function is None else f"{getattr(named, '__module__', '')}:{named.__qualname__}"
