"""Names for the parts of a sample, such as `json[caption]`, and their values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Callable, NamedTuple

import orjson

from flamingo_data.common.limits import Limits
from flamingo_data.errors import Skip
from flamingo_data.sources.records import Members
from flamingo_data.sources.rows.records import PATHS
from flamingo_data.text.parsing import parse_json, parse_text

KEY = "__key__"
#: A number in [0, 1) for a purpose, as `Sample.random` gives.
Draw = Callable[[str], float]

_FIELD = re.compile(r"([^\[\]]+)((?:\[[^\[\]]+\])*)")
_DOTTED = re.compile(r"((?:.*?\.)?json)(?:\.gz)?\.(?!gz$)(.+)")
_DEPTH_SHOWN = 3


class Field(NamedTuple):
    """A member, or a part of its JSON."""

    member: str
    #: Keys and list positions in the member's JSON.
    path: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Field:
        if not (match := _FIELD.fullmatch(text)):
            raise ValueError(f"cannot be {text!r}. Name a member, as in 'txt', or a part of one, as in 'json[uid]'.")
        steps = re.findall(r"\[(.*?)\]", match[2])
        return cls(match[1].lstrip(".").lower(), tuple(step.strip("'\"") for step in steps))

    @property
    def inner(self) -> Field | None:
        """The part of a member that it names. `json.caption` names one too, where no member has that suffix."""
        if self.path:
            return self
        return Field(match[1], tuple(match[2].split("."))) if (match := _DOTTED.fullmatch(self.member)) else None

    def __str__(self) -> str:
        return self.member + "".join(f"[{step}]" for step in self.path)


class FieldRules(NamedTuple):
    """What a source's keys say about the members and fields of its samples, by their names in lower case."""

    #: Those that `ignore` hides from the task.
    ignored: frozenset[str] = frozenset()
    #: Those that `members`, a filter or a lookup reads, or that a function may.
    used: frozenset[str] = frozenset()
    #: The members that `members` makes.
    made: frozenset[str] = frozenset()


NO_RULES = FieldRules()


class SampleFields:
    """Reads one sample's fields, and parses no member twice."""

    def __init__(self, key: str, members: Members, limits: Limits, draw: Draw | None = None) -> None:
        #: None where nothing is random, as in evaluation.
        self.draw = draw
        self.key, self.members, self._limits = key, members, limits
        self._parsed: dict[bytes, Any] = {}

    def get(self, field: Field) -> Any:
        """None if it is absent or null. A whole member is text."""
        if field.member not in self.members:
            if field.path or not (inner := field.inner):
                return self.key if field == (KEY, ()) else None
            return self.get(inner)
        if not field.path:
            return parse_text(self.members[field.member], self._limits).strip()
        value = self.json(field.member)
        for step in field.path:
            if isinstance(value, dict):
                value = value[step] if step in value else next((value[k] for k in value if k.lower() == step), None)
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                return None
        return value

    def json(self, member: str) -> Any:
        data = self.members[member]
        if (value := self._parsed.get(data)) is None:
            value = self._parsed[data] = parse_json(data, self._limits)
            if isinstance(value, dict) and isinstance(paths := value.get(PATHS), dict):
                value.update(paths)
        return value

    def has(self, field: Field) -> bool:
        return (not field.path and field.member in self.members) or self.get(field) is not None

    def missing(self, field: Field) -> Skip:
        return Skip(f"missing:{field}", f"its members are {', '.join(list(self.members)[:8])}")

    def names(self, containers: set[str]) -> Iterator[str]:
        """Every member, and the fields inside JSON members and `containers`."""
        for suffix in self.members:
            yield suffix
            if suffix in containers or suffix.endswith("json"):
                with suppress(Skip):
                    yield from map(str, _inside(Field(suffix), parse_json(self.members[suffix], self._limits)))


def _inside(field: Field, value: Any) -> Iterator[Field]:
    parts = value if isinstance(value, Mapping) else {"0": value[0]} if value and isinstance(value, list) else {}
    for step, part in parts.items():
        if part is not None and len(field.path) < _DEPTH_SHOWN:
            yield (inner := Field(field.member, (*field.path, step)))
            yield from _inside(inner, part)


def as_member(value: Any) -> bytes:
    """Bytes as they are, text as UTF-8, and anything else as JSON."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return value if isinstance(value, bytes) else bytes(value)
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
