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
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.runtime.ranks import gather_states
from flamingo_data.stream.stats import flatten_stats, sum_stats


def place(loader: Loader, rank: int, world_size: int, group: Any = None) -> None:
    """Move `loader` to the framework's data-parallel rank, which is often unknown when a loader is made."""
    control = LoaderControl(loader)
    config, layout = control.config, control.layout
    if (layout.rank, layout.world_size) == (rank, world_size):
        return
    is_placed = any(value is not None for value in (config.rank, config.world_size, config.group))
    if is_placed or loader.epoch or loader.batches_done:
        raise ConfigError(
            f"The loader is rank {layout.rank} of {layout.world_size}, but the framework runs this process as "
            f"data-parallel rank {rank} of {world_size}. Leave rank, world_size and group unset, and hand the loader "
            "over before it gives a batch or loads a state."
        )
    control.reconfigure(rank=rank, world_size=world_size, group=group)


def equalize_steps(loader: Loader) -> None:
    """Give all ranks as many evaluation batches. A loop with collectives would hang if one rank had fewer."""
    control = LoaderControl(loader)
    if control.config.evaluate and control.layout.world_size > 1 and not control.config.equal_steps:
        control.reconfigure(equal_steps=True)


def all_states(loader: Loader, state: dict[str, Any] | None = None) -> list[Any]:
    """One state for each data-parallel rank. All ranks must call it."""
    state = loader.state_dict() if state is None else state
    if LoaderControl(loader).layout.world_size == 1:
        return [state]
    # The ranks of one tensor-parallel group hold the same state.
    return list({json.dumps(each): each for each in gather_states(state, loader.data_parallel_group)}.values())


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
    layout = LoaderControl(loader).layout
    own = layout.rank, loader.stats()
    by_rank = dict(gather_states(own, loader.data_parallel_group) if layout.world_size > 1 else [own])
    flat = flatten_stats(sum_stats(by_rank.values()), "data/")
    return {metric_name(name): value for name, value in flat.items()}


def metric_name(name: str) -> str:
    return re.sub(r"[^\w./-]+", "_", name).rstrip("_")
