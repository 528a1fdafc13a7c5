"""Where the user has set no value, a loaded state's wins over the default.

That lets a release correct a default, while stored runs go on as they were.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from flamingo_data.common import checks
from flamingo_data.config.loader import LoaderConfig, PackingConfig
from flamingo_data.config.sources import SourceConfig, TaskConfig
from flamingo_data.errors import ConfigError
from flamingo_data.state.codec import reading_a_state, was_balanced
from flamingo_data.state.fingerprint import Fields, split_fingerprint
from flamingo_data.tasks import defaults_of

logger = logging.getLogger("flamingo_data")

_LOADER_KEYS = ("seed", "resampled", "window_samples", "window_bytes", "mix_by")
# Options of tasks that a state holds only if they differ from these values, which are what earlier releases did.
_IF_ABSENT = {"add_eos": False, "turn_weights": False}


def with_saved_options(config: LoaderConfig, fingerprint: Mapping[str, Any], states: Any) -> LoaderConfig:
    """`config` with the state's value for each option that it leaves unset, or `config` itself if they agree.

    `fingerprint` is that of a loader made from `config`.
    """
    state = next(iter(checks.as_list(states)), None)
    if not (isinstance(state, Mapping) and isinstance(state.get("fingerprint"), Mapping)):
        return config  # Loading it says what is wrong.
    with reading_a_state():
        (settings, sources), (saved, saved_sources) = map(split_fingerprint, (fingerprint, state["fingerprint"]))
        keys = _loader_keys(config, settings, saved)
        is_grouped_alike = bool(saved["packing"]) if config.packs else config.has_buckets
        if is_grouped_alike and "balance" not in config.given() and was_balanced(state) is False:
            keys["balance"] = False
        active = [index for index, source in enumerate(config.sources) if source.peak_weight]
        options = {
            index: _task_options(config, config.sources[index], own, _saved_source(place, sources, saved_sources))
            for place, (index, own) in enumerate(zip(active, sources))
        }
    taken = {**keys, **{f"task.{name}": value for own in options.values() for name, value in own.items()}}
    if not taken:
        return config
    sources_now = [_with_task_options(config, each, options.get(index)) for index, each in enumerate(config.sources)]
    try:
        config = config.changed(**keys, sources=sources_now)
    except ConfigError:
        return config  # The keys that are set rule the saved ones out, and loading the state names the difference.
    listed = ", ".join(f"{key}={value!r}" for key, value in taken.items())
    logger.warning("The run goes on with its state's %s, in place of the default.", listed)
    return config


def _loader_keys(config: LoaderConfig, now: Fields, saved: Fields) -> dict[str, Any]:
    given = config.given()
    keys = {
        key: saved[key] for key in _LOADER_KEYS if key not in given and saved.get(key, now.get(key)) != now.get(key)
    }
    # Release 0.1 made whole passes with a processor even if told to continue, and its states say so.
    was_overruled = config.processor is not None and (config.epoch_mode, saved["epoch_mode"]) == ("continue", "pass")
    may_differ = (config.epoch_mode is None or was_overruled) and not config.evaluate
    if may_differ and saved["epoch_mode"] not in (now["epoch_mode"], "evaluate"):
        keys["epoch_mode"] = saved["epoch_mode"]
    packing: PackingConfig | None = config.packs
    if packing and saved.get("packing") and "block_rows" not in packing.given():
        block_rows = json.loads(saved["packing"])[0]
        if block_rows != packing.block_rows:
            keys["packing"] = {**packing.given(), "block_rows": block_rows}
    return keys


def _saved_source(place: int, sources: Sequence[Fields], saved: Sequence[Fields]) -> Fields:
    """The saved source with the same shards, or else the one in the same place if no other source has its shards."""
    in_place = saved[place : place + 1]
    alike = [each for each in (*in_place, *saved) if each["shards"] == sources[place]["shards"]]
    unclaimed = [each for each in in_place if all(each["shards"] != source["shards"] for source in sources)]
    return next(iter(alike + unclaimed), {})


def _task_options(config: LoaderConfig, source: SourceConfig, now: Fields, saved: Fields) -> dict[str, Any]:
    task = source.task or config.task
    if not isinstance(task, TaskConfig) or saved.get("task.type") != now.get("task.type"):
        return {}
    saved = {**{f"task.{name}": value for name, value in _IF_ABSENT.items()}, **saved}
    # An option that a state holds in another form than a config does, such as a hash, cannot be taken back.
    return _video_options(task, now, saved) | {
        name: saved[field]
        for name, default in defaults_of(task.type, task.given(), config.processor is not None).items()
        if name not in task.given() and default is not None
        if now.get(field := f"task.{name}") == default != saved.get(field, default)
    }


def _video_options(task: TaskConfig, now: Fields, saved: Fields) -> dict[str, Any]:
    """Earlier releases took 8 frames from every clip, and made none smaller to fit."""
    if not ("task.video" in now and "task.video" in saved):
        return {}
    given, then = task.given().get("video") or {}, json.loads(saved["task.video"])
    if not isinstance(given, Mapping) or given.keys() & {"fps", "min_frames", "max_frames"}:
        return {}
    earlier = {"frames": then["frames"], "shrink_to_fit": then.get("shrink_to_fit", False)}
    usual = json.loads(now["task.video"])
    taken = {key: value for key, value in earlier.items() if key not in given and value != usual.get(key)}
    return {"video": {**given, **taken}} if taken else {}


def _with_task_options(config: LoaderConfig, source: SourceConfig, options: Mapping[str, Any] | None) -> SourceConfig:
    task = source.task or config.task
    if not (options and isinstance(task, TaskConfig)):
        return source
    return source.model_copy(update={"task": task.model_copy(update=options)})
