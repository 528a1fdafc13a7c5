"""The loaders that `validate --deep` and `preview` look at: one rank, in this process, that saves nothing."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from flamingo_data import checks
from flamingo_data.config.files import read_config
from flamingo_data.errors import ConfigError, ShardError, Skip
from flamingo_data.loader import Loader
from flamingo_data.sources.source import Source
from flamingo_data.stores.streams import ReadContext
from flamingo_data.task import IMAGE_SUFFIXES, Sample
from flamingo_data.text.encoder import END_OF_CHUNK, IMAGE
from flamingo_data.tools.validate.subjects import Subject

_OPENFLAMINGOS_TOKENS = {"special_tokens": [END_OF_CHUNK, IMAGE], "pad_token": "<PAD>"}
_TASK_BY_FIELD = {"text_list": "mmc4", "is_gpt": "mmc4", "conversations": "conversation", "texts": "interleaved"}
_SAMPLES_TO_GUESS_FROM = _SHARDS_TO_GUESS_FROM = 10


def trial_loader(subject: Subject, tokenizer: str | None) -> Loader:
    """The whole world's only rank, with an endless epoch, which counts what would stop a run."""
    keys = {**subject.keys, "rank": 0, "world_size": 1, "lanes": None, "batches_per_epoch": sys.maxsize}
    keys.update(on_shard_error="skip", on_task_error="skip")
    if not subject.is_config:
        keys = {"batch_size": 32, **keys, "task": keys.get("task") or _guess_task(subject.sources[0].shards)}
    return _loader("the config", keys, tokenizer)


def preview_loader(
    config: str, batches: int, seed: int | None, tokenizer: str | None, image_processor: str | None
) -> Loader:
    """The config's own rank, or else the first of the smallest world that fits. A launcher's variables are ignored."""
    keys = read_config(config)
    defaults = {"rank": 0, "world_size": _fewest_ranks(keys), "batches_per_epoch": batches}
    keys.update({name: value for name, value in defaults.items() if keys.get(name) is None})
    given = {"seed": seed, "image_processor": image_processor}
    keys.update({name: value for name, value in given.items() if value is not None})
    return _loader(config, keys, tokenizer)


def _loader(label: str, keys: Mapping[str, Any], tokenizer: str | None) -> Loader:
    keys = {**keys, "workers": 0, "state_dir": None, "pin_memory": False}  # None of these changes a batch.
    if tokenizer:
        own = keys.get("tokenizer")
        keys["tokenizer"] = {**(own if isinstance(own, Mapping) else _OPENFLAMINGOS_TOKENS), "name": tokenizer}
    try:
        return checks.call_with_options(label, Loader, keys)
    except ConfigError as error:
        if "needs a tokenizer" in str(error):
            raise ConfigError("The task needs a tokenizer. Pass --tokenizer with a folder or a hub name.") from None
        raise


def _fewest_ranks(keys: Mapping[str, Any]) -> int:
    """A config for a cluster may have more lanes than one rank's batch can draw from."""
    lanes, rows = keys.get("lanes"), keys.get("batch_size")
    if isinstance(lanes, int) and isinstance(rows, int) and lanes > 0 and not keys.get("evaluate"):
        return lanes // math.gcd(lanes, rows)
    return 1


def _guess_task(shards: Source) -> str:
    for shard in range(min(len(shards), _SHARDS_TO_GUESS_FROM)):
        with suppress(ShardError), closing(shards.read(shard, 0, ReadContext())) as records:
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
