"""Between configs and subjects. Plain validation stays clear of this module, which imports torch."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from flamingo_data import checks
from flamingo_data.config.files import read_config
from flamingo_data.config.native import Loader
from flamingo_data.config.sources import make_sources
from flamingo_data.errors import ConfigError, ShardError, Skip
from flamingo_data.inspection.subjects import Data, Subject
from flamingo_data.limits import Limits
from flamingo_data.loader.task import IMAGE_SUFFIXES, Sample, Task
from flamingo_data.shards.shard_set import ShardSet
from flamingo_data.shards.streams import Reading
from flamingo_data.tasks.context import TaskContext

_TASK_BY_FIELD = {"text_list": "mmc4", "is_gpt": "mmc4", "conversations": "conversation", "texts": "interleaved"}
_SAMPLES_TO_GUESS_FROM = _SHARDS_TO_GUESS_FROM = 10


class _NoTask(Task):
    def prepare(self, sample: Sample) -> Skip:
        return Skip("no_task")


def subject_of_config(path: str, changes: Mapping[str, Any], samples_per_epoch: int | None) -> Subject:
    """Tasks are left unbuilt, so that shards can be counted without the tokenizer."""
    keys = {**read_config(path), **changes}
    checks.known_keys(path, keys, inspect.signature(Loader).parameters)
    settings = [{**each, "task": None} if isinstance(each, Mapping) else each for each in _listed(keys.get("sources"))]
    limits, storage_options = Limits.of(keys.get("limits")), keys.get("storage_options")
    sources = make_sources(settings, _NoTask(), TaskContext(), limits, storage_options)
    named = (_listed(each.get("shards") if isinstance(each, Mapping) else each) for each in settings)
    patterns = [pattern for some in named for pattern in some if isinstance(pattern, str)]
    data = [Data(source.name, source.shards, source.weight) for source in sources]
    return Subject(path, data, patterns, keys, samples_per_epoch, is_config=True)


def trial_loader(subject: Subject) -> Loader:
    """The subject's loader as one rank in this process, with an endless epoch, that saves nothing."""
    keys = {key: value for key, value in subject.keys.items() if key not in ("lanes", "state_dir")}
    if not subject.is_config:
        keys = {"batch_size": 32, **keys, "task": keys.get("task") or _guess_task(subject.sources[0].shards)}
    alone = {"rank": 0, "world_size": 1, "workers": 0, "pin_memory": False, "batches_per_epoch": sys.maxsize}
    try:
        return Loader.from_config({**keys, **alone, "on_shard_error": "skip", "on_task_error": "skip"})
    except ConfigError as error:
        if "needs a tokenizer" in str(error):
            raise ConfigError("--deep needs the tokenizer. Pass --tokenizer with a folder or a hub name.") from None
        raise


def _guess_task(shards: ShardSet) -> str:
    for shard in range(min(len(shards), _SHARDS_TO_GUESS_FROM)):
        with suppress(ShardError), closing(shards.read(shard, 0, Reading())) as records:
            for record in islice(records, _SAMPLES_TO_GUESS_FROM):
                sample, fields = Sample(record.key, record.read()), None
                with suppress(Skip):
                    fields = sample.json()
                for field, task in _TASK_BY_FIELD.items():
                    if isinstance(fields, dict) and field in fields:
                        return task
                if "txt" in sample and any(suffix in sample for suffix in IMAGE_SUFFIXES):
                    return "caption"
    raise ConfigError(f"Cannot tell the task from the first samples of {shards.label(0)}. Pass --task, or a config.")


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
