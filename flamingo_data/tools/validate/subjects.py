"""What is to be validated: one loader's data and settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from flamingo_data.config.files import read_config
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.sources import SourceConfig, open_sources
from flamingo_data.errors import ConfigError
from flamingo_data.order.mixing import Weight
from flamingo_data.sources.archives.finding import names_archives
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.sources.source import Source
from flamingo_data.stores.locations import label_of
from flamingo_data.tools.configs import ModelNames, inspected_keys


class SubjectSource(NamedTuple):
    """A source without its task, which would need a tokenizer."""

    name: str
    shards: Source
    weight: Weight
    keys: SourceConfig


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

    def with_model(self, model: ModelNames) -> Subject:
        return replace(self, config=model.applied(self.config))


def subject_of_shards(name: str, patterns: Sequence[str], keys: Mapping[str, Any], samples: int | None) -> Subject:
    """Shards named on the command line. With no patterns, only the length of an epoch can be worked out."""
    config = LoaderConfig.of({"sources": {"name": name, "shards": list(patterns)}, "workers": 1, **keys})
    return Subject(name, config, _open(config) if patterns else [], samples)


def subject_of_data(
    patterns: Sequence[str], keys: Mapping[str, Any], samples: int | None, model: ModelNames, runs_task: bool
) -> Subject:
    """As shards. Where they are none, or rows that a task needs more keys for, as the sources that `inspect` finds."""
    path, *others = patterns

    def inspected() -> dict[str, Any]:
        with suppress(ConfigError):
            return {} if others or "task" in keys else inspected_keys(path, model)
        return {}

    try:
        subject = subject_of_shards("the data", patterns, keys, samples).with_model(model)
    except ConfigError:
        if not (found := inspected()):
            raise
    else:
        has_rows = isinstance(subject.sources[0].shards, RowSource)
        found = inspected() if runs_task and (has_rows or not names_archives(path)) else {}
        sources = found.get("sources", [{}])
        has_media_root = any("media_root" in source for source in sources)  # A folder's tars may hold rows' files.
        if not (has_media_root or (has_rows and (len(sources) > 1 or "members" in sources[0]))):
            return subject
    config = LoaderConfig.of({**found, "workers": 1, "batch_size": None, **keys})
    return Subject(label_of(path), config, _open(config), samples)


def subject_of_config(path: str, changes: Mapping[str, Any], samples: int | None) -> Subject:
    """A config file. Its `processes` are dropped: they change no result, and might exceed the workers in `changes`."""
    config = LoaderConfig.of(read_config(path), path).changed(**changes, processes=None)
    return Subject(path, config, _open(config), samples, is_config=True)


def _open(config: LoaderConfig) -> list[SubjectSource]:
    opened = open_sources(config.sources, config.limits, config.storage)
    return [SubjectSource(source.name or where, shards, source.weight, source) for where, source, shards in opened]
