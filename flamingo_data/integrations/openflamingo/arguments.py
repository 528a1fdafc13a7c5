"""Reads a train script's `args`, and adds our optional flags to its parser."""

from __future__ import annotations

import argparse
import json
from typing import Any, get_args

from flamingo_data.common import checks
from flamingo_data.config.loader import WINDOW_BYTES, ChangePolicy, ErrorPolicy, LoaderConfig, Shuffle
from flamingo_data.errors import ConfigError

_POLICIES = get_args(ErrorPolicy)
_OURS: dict[str, dict[str, Any]] = {
    "data_lanes": {"type": int, "help": "logical readers over all ranks; a run can resume on any divisor of it"},
    "data_epoch_mode": {"choices": ("continue", "restart"), "default": "continue", "help": "where an epoch starts"},
    "data_state_dir": {"help": "folder in which each rank saves its position at the end of every epoch"},
    "data_flip_probability": {"type": float, "default": 0.5, "help": "chance of mirroring an image"},
    "laion_max_tokens": {"type": int, "default": 32, "help": "tokens at which a caption is cut"},
    "mmc4_max_tokens": {"type": int, "default": 256, "help": "tokens at which a document is cut"},
    "data_window_bytes": {"type": int, "default": WINDOW_BYTES, "help": "size of each lane's shuffle window"},
    "data_fast_decode": {"action": "store_true", "default": False, "help": "decode large JPEGs at a reduced scale"},
    "data_on_shard_error": {"choices": _POLICIES, "default": "skip", "help": "for a missing or damaged shard"},
    "data_on_task_error": {"choices": _POLICIES, "default": "raise", "help": "for an image processor's exception"},
    "data_limits": {"type": json.loads, "help": """JSON, such as '{"pixels": 300000000}'"""},
    "data_storage_options": {"type": json.loads, "help": "JSON with options for an object store's client"},
    "data_start_method": {"help": "fork, spawn or forkserver; by default, that of multiprocessing"},
    "data_shuffle": {"choices": get_args(Shuffle), "help": "what is permuted; by default blocks, or as in the state"},
    "data_on_change": {"choices": get_args(ChangePolicy), "default": "raise", "help": "for a state of a changed run"},
    "data_cache": {"type": json.loads, "help": "JSON with dir and max_bytes of a local cache for remote shards"},
    "data_processes": {"type": int, "help": "processes that hold the workers; by default 1, and above 4 one for each"},
}
# A loader's keys, and the attributes of `args` that hold them.
_LOADER_KEYS = {
    "resampled": "dataset_resampled",
    **{name: name for name in ("seed", "workers", "rank", "world_size")},
    **{key: name for name in _OURS if (key := name.removeprefix("data_")) in LoaderConfig.model_fields},
}


def add_data_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the optional flags that flamingo_data reads beyond OpenFlamingo's own."""
    group = parser.add_argument_group("flamingo_data")
    for name, options in _OURS.items():
        group.add_argument(f"--{name}", **options)
    return parser


class Arguments:
    """Any object with attributes. An attribute that is None counts as unset."""

    def __init__(self, args: Any) -> None:
        self._args = args

    def get(self, name: str) -> Any:
        value = getattr(self._args, name, None)
        return _OURS.get(name, {}).get("default") if value is None else value

    def required(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise ConfigError(f"args.{name} is not set. Pass --{name}.")
        return value

    def checked(self, name: str, kind: Any, default: Any = None) -> Any:
        """A value that is checked under the name that the user knows it by."""
        unset = default is not None and self.get(name) is None
        return checks.validate(kind, default if unset else self.required(name), f"args.{name}")

    def loader_keys(self) -> dict[str, Any]:
        """Those that both of OpenFlamingo's loaders have, as far as they are set."""
        return {
            key: self.checked(name, LoaderConfig.model_fields[key].rebuild_annotation())
            for key, name in _LOADER_KEYS.items()
            if self.get(name) is not None
        }
