"""A config's `sources`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import ConfigError
from flamingo_data.limits import Limits
from flamingo_data.sources.patterns import ShardSpec, expand_shards
from flamingo_data.sources.source import Source, TarSource
from flamingo_data.stream.spec import SourceSpec
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext

StorageOptions = Mapping[str, Any]

# Each takes the limits, the storage options, and then a source's own keys.
_KINDS = {
    "shards": "flamingo_data.config.sources:tar_source",
    "energon": "flamingo_data.config.energon:energon_source",
    "manifest": "flamingo_data.config.manifest:manifest_source",
}
_COMMON_KEYS = ("name", "weight", "task", "members", "storage_options")


def make_sources(
    settings: Any, task: Any, context: TaskContext, limits: Limits, storage_options: StorageOptions | None
) -> list[SourceSpec]:
    """`task` serves the sources that have none of their own. A source of weight 0 is left out."""
    settings = settings if isinstance(settings, (list, tuple)) else [settings]
    if len(settings) > 1 and all(isinstance(setting, (str, os.PathLike)) for setting in settings):
        settings = [{"shards": settings}]  # A plain list is a list of shards, not so many sources of equal weight.
    shared_task = None if task is None else make_task(task, context)
    sources = []
    for index, setting in enumerate(settings):
        where = f"sources[{index}]"
        options = _as_mapping(where, setting)
        common = {key: value for key in _COMMON_KEYS if (value := options.pop(key, None)) is not None}
        if not (weight := checks.number(f"{where}.weight", common.get("weight", 1), 0)):
            continue
        shards = make_shard_set(options, limits, common.get("storage_options", storage_options), where)
        own_task = make_task(common["task"], context, f"{where}.task") if "task" in common else shared_task
        if own_task is None:
            raise ConfigError(f"{where} has no task. Set one for all sources, such as 'task: caption', or give it one.")
        name = checks.string(f"{where}.name", common.get("name", where))
        sources.append(
            SourceSpec(name, shards, own_task, weight, _members(f"{where}.members", common.get("members", {})))
        )
    if not sources:
        raise ConfigError("sources needs at least one entry with a weight above 0, such as {shards: data/*.tar}.")
    return sources


def make_shard_set(
    setting: Any, limits: Limits, storage_options: StorageOptions | None, where: str = "the source"
) -> Source:
    options = _as_mapping(where, setting)
    kinds = [kind for kind in _KINDS if kind in options]
    if kinds in ([], ["shards"]):
        checks.known_keys(where, options, [*_KINDS, *_COMMON_KEYS])
    if len(kinds) != 1:
        raise ConfigError(f"{where} needs exactly one of the keys {', '.join(_KINDS)}.")
    if storage_options is not None:
        storage_options = checks.mapping("storage_options", storage_options)
    return checks.call_with_options(
        where, checks.import_object(where, _KINDS[kinds[0]]), options, limits, storage_options
    )


def tar_source(limits: Limits, storage_options: StorageOptions | None, *, shards: ShardSpec) -> Source:
    return TarSource(expand_shards(shards, limits, storage_options), storage_options)


def _as_mapping(where: str, setting: Any) -> dict[str, Any]:
    return {"shards": setting} if isinstance(setting, (str, os.PathLike)) else checks.mapping(where, setting)


def _members(where: str, setting: Any) -> dict[str, list[str]]:
    def suffix(value: Any) -> str:
        return checks.string(where, value).lstrip(".").lower()

    return {
        suffix(wanted): [suffix(name) for name in (names if isinstance(names, (list, tuple)) else [names])]
        for wanted, names in checks.mapping(where, setting).items()
    }
