"""Reads a train script's `args`, and adds our optional flags to its parser."""

from __future__ import annotations

import argparse
import json
from typing import Any, Callable, TypeVar

from flamingo_data.errors import ConfigError
from flamingo_data.stream.spec import EPOCH_MODES, ERROR_POLICIES, WINDOW_BYTES

T = TypeVar("T")

_OURS: dict[str, dict[str, Any]] = {
    "data_lanes": {"type": int, "help": "logical readers over all ranks; a run can resume on any divisor of it"},
    "data_epoch_mode": {"choices": EPOCH_MODES, "default": "continue", "help": "where an epoch starts"},
    "data_state_dir": {"help": "folder in which each rank saves its position at the end of every epoch"},
    "data_flip_probability": {"type": float, "default": 0.5, "help": "chance of mirroring an image"},
    "laion_max_tokens": {"type": int, "default": 32, "help": "tokens at which a caption is cut"},
    "mmc4_max_tokens": {"type": int, "default": 256, "help": "tokens at which a document is cut"},
    "data_window_bytes": {"type": int, "default": WINDOW_BYTES, "help": "size of each lane's shuffle window"},
    "data_fast_decode": {"action": "store_true", "default": False, "help": "decode large JPEGs at a reduced scale"},
    "data_on_shard_error": {"choices": ERROR_POLICIES, "default": "skip", "help": "for a missing or damaged shard"},
    "data_on_task_error": {"choices": ERROR_POLICIES, "default": "raise", "help": "for an image processor's exception"},
    "data_limits": {"type": json.loads, "help": """JSON, such as '{"pixels": 300000000}'"""},
    "data_storage_options": {"type": json.loads, "help": "JSON with options for an object store's client"},
    "data_start_method": {"help": "fork, spawn or forkserver; by default, that of multiprocessing"},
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

    def checked(self, name: str, check: Callable[..., T], *bounds: Any, default: Any = None) -> T:
        """A value that is checked under the name that the user knows it by."""
        unset = default is not None and self.get(name) is None
        return check(f"args.{name}", default if unset else self.required(name), *bounds)
