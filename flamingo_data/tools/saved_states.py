"""Finds the loader's state in a file that a trainer saved."""

from __future__ import annotations

import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from flamingo_data.errors import ConfigError


def read_states(path: str) -> list[Mapping[str, Any]]:
    """From JSON or from `torch.save`, at any depth: one rank's state, or those of all ranks."""
    file = Path(path).expanduser()
    try:
        is_torch = zipfile.is_zipfile(file)
        saved = torch.load(file, "cpu", weights_only=True, mmap=True) if is_torch else json.loads(file.read_bytes())
    except (OSError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"Cannot read the state {path}: {cause} Save state_dict() as JSON or with torch.") from None
    states = list(_states_in(saved))
    if not states:
        raise ConfigError(f"{path} holds no loader state. Save what state_dict() or gather_states() returns.")
    if any(state["fingerprint"] != states[0]["fingerprint"] for state in states):
        raise ConfigError(f"{path} holds the states of several loaders. Save those of one in a file of their own.")
    return states


def _states_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping) and {"format", "num_lanes", "lanes", "fingerprint"} <= value.keys():
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _states_in(item)
