"""What is to be validated: one loader's data and settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flamingo_data.limits import Limits
from flamingo_data.sources.patterns import expand_shards
from flamingo_data.sources.source import Source, TarSource


class Data(NamedTuple):
    """A source without its task, which would need a tokenizer."""

    name: str
    shards: Source
    weight: float = 1.0


@dataclass
class Subject:
    name: str
    sources: list[Data]
    #: The shards as the user wrote them.
    patterns: Sequence[str]
    #: Keywords of `Loader`.
    keys: dict[str, Any]
    #: Takes the place of `batches_per_epoch`.
    samples_per_epoch: int | None = None
    #: A config describes a `Loader`. Anything else is taken for `get_data`, whose epochs depend on its workers.
    is_config: bool = False

    @property
    def limits(self) -> Limits:
        return Limits.of(self.keys.get("limits"))


def subject_of_shards(name: str, patterns: Sequence[str], keys: Mapping[str, Any], samples: int | None) -> Subject:
    """With no patterns, only the length of an epoch can be worked out."""
    sources = [Data(name, TarSource(expand_shards(patterns, Limits())))] if patterns else []
    return Subject(name, sources, patterns, {"sources": {"name": name, "shards": list(patterns)}, **keys}, samples)
