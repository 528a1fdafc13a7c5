"""What every framework needs: a loader on the framework's ranks, all ranks' states, and statistics to log."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec

from flamingo_data.common.files import atomic_write
from flamingo_data.errors import ConfigError, StateError
from flamingo_data.loader import Loader
from flamingo_data.runtime.ranks import gather_states
from flamingo_data.stream.stats import flatten_stats, sum_stats


def place(loader: Loader, rank: int, world_size: int, group: Any = None) -> None:
    """Move `loader` to the framework's data-parallel rank, which is often unknown when a loader is made."""
    config, layout = loader._config, loader._layout
    if (layout.rank, layout.world_size) == (rank, world_size):
        return
    if any(value is not None for value in (config.rank, config.world_size, config.group)) or _has_moved(loader):
        raise ConfigError(
            f"The loader is rank {layout.rank} of {layout.world_size}, but the framework runs this process as "
            f"data-parallel rank {rank} of {world_size}. Leave rank, world_size and group unset, and hand the loader "
            "over before it gives a batch or loads a state."
        )
    loader._start(config.changed(rank=rank, world_size=world_size, group=group))


def equalize_steps(loader: Loader) -> None:
    """For frameworks whose evaluation loop has collectives, which hang if one rank has fewer batches."""
    if loader._config.evaluate and loader._layout.world_size > 1 and not loader._config.equal_steps:
        loader._start(loader._config.changed(equal_steps=True))


def ends_epoch(loader: Loader) -> bool:
    """Whether the batch that was just received is the epoch's last."""
    return loader._epochs.progress.finished


def all_states(loader: Loader, state: dict[str, Any] | None = None) -> list[Any]:
    """One state for each data-parallel rank. All ranks must call it."""
    state = loader.state_dict() if state is None else state
    if loader._layout.world_size == 1:
        return [state]
    # The ranks of one tensor-parallel group hold the same state.
    return list({json.dumps(each): each for each in gather_states(state, loader._config.group)}.values())


def resume(loader: Loader, states: Sequence[Any]) -> None:
    loader._load(states, any_layout=True)


def write_states(file: Path, states: Sequence[Any]) -> None:
    with atomic_write(file) as output:
        output.write(json.dumps(states).encode())


def read_states(file: str | Path) -> Any:
    """`file` may be a URL, as in open_clip's --resume."""
    try:
        with fsspec.open(str(file), "rb", expand=False) as opened:
            return json.load(opened)
    except ValueError as error:
        raise StateError(f"The saved state {file} is damaged ({error}). Resume from another checkpoint.") from None


def metrics(loader: Loader) -> dict[str, float]:
    """All ranks' statistics, under names that every logger takes. All ranks must call it."""
    own = loader._layout.rank, loader.stats()
    by_rank = dict(gather_states(own, loader._config.group) if loader._layout.world_size > 1 else [own])
    flat = flatten_stats(sum_stats(by_rank.values()), "data/")
    return {re.sub(r"[^\w./-]+", "_", name).rstrip("_"): value for name, value in flat.items()}


def _has_moved(loader: Loader) -> bool:
    return bool(loader.epoch or loader.batches_done)
