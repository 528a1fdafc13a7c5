"""What is to be validated: one loader's data and settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flamingo_data.config.files import read_config
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.sources import open_sources
from flamingo_data.order.mixing import Weight
from flamingo_data.sources.source import Source


class SubjectSource(NamedTuple):
    """A source without its task, which would need a tokenizer."""

    name: str
    shards: Source
    weight: Weight


@dataclass
class Subject:
    """One loader to validate: its config, and its sources, opened."""

    name: str
    config: LoaderConfig
    sources: list[SubjectSource]
    #: Takes the place of `batches_per_epoch`.
    samples_per_epoch: int | None = None
    #: A config describes a `Loader`. Anything else is taken for `get_data`, whose epochs depend on its workers.
    is_config: bool = False


def subject_of_shards(name: str, patterns: Sequence[str], keys: Mapping[str, Any], samples: int | None) -> Subject:
    """Shards named on the command line. With no patterns, only the length of an epoch can be worked out."""
    config = LoaderConfig.of({"sources": {"name": name, "shards": list(patterns)}, "workers": 1, **keys})
    return Subject(name, config, _open(config) if patterns else [], samples)


def subject_of_config(path: str, changes: Mapping[str, Any], samples: int | None) -> Subject:
    """A config file. Its `processes` are dropped: they change no result, and might exceed the workers in `changes`."""
    config = LoaderConfig.of(read_config(path), path).changed(**changes, processes=None)
    return Subject(path, config, _open(config), samples, is_config=True)


def _open(config: LoaderConfig) -> list[SubjectSource]:
    opened = open_sources(config.sources, config.limits, config.storage)
    return [SubjectSource(source.name or where, shards, source.weight) for where, source, shards in opened]
