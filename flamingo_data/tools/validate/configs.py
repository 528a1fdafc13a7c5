"""Makes a subject of a config. Plain validation stays clear of this module, which imports torch."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from flamingo_data import checks
from flamingo_data.config.files import read_config
from flamingo_data.config.sources import make_sources
from flamingo_data.errors import Skip
from flamingo_data.limits import Limits
from flamingo_data.loader import Loader
from flamingo_data.task import Sample, Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tools.validate.subjects import Data, Subject


class _NoTask(Task):
    def prepare(self, sample: Sample) -> Skip:
        return Skip("no_task")


def subject_of_config(path: str, changes: Mapping[str, Any], samples_per_epoch: int | None) -> Subject:
    """Tasks are left unbuilt, so that shards can be counted without the tokenizer."""
    keys = {**read_config(path), **changes}
    checks.known_keys(path, keys, inspect.signature(Loader).parameters)
    settings = [
        {**each, "task": None} if isinstance(each, Mapping) else each for each in checks.as_list(keys.get("sources"))
    ]
    limits, storage_options = Limits.of(keys.get("limits")), keys.get("storage_options")
    sources = make_sources(settings, _NoTask(), TaskContext(), limits, storage_options)
    named = (checks.as_list(each.get("shards") if isinstance(each, Mapping) else each) for each in settings)
    patterns = [pattern for some in named for pattern in some if isinstance(pattern, str)]
    data = [Data(source.name, source.shards, source.weight) for source in sources]
    return Subject(path, data, patterns, keys, samples_per_epoch, is_config=True)
