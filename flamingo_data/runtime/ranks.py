"""Which rank this process is, and how ranks exchange their states."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from flamingo_data.errors import ConfigError

# Innermost launcher first: torchrun is often started by Slurm.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def find_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Complete what was given from Horovod, then torch.distributed, then a launcher's variables."""
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        where, found_rank, found_size = next(_found(), ("", None, None))
        if world_size and found_size not in (None, world_size):
            raise ConfigError(f"world_size is {world_size}, but {where} says {found_size}. Fix it, or also set rank.")
        rank, world_size = found_rank if rank is None else rank, world_size or found_size or 1
    if rank is None and world_size > 1:
        raise ConfigError(
            f"world_size is {world_size}, but this process has no rank, so all would read the same samples. Set rank, "
            "or initialise torch.distributed or Horovod before making the loader."
        )
    if (rank or 0) >= world_size:
        raise ConfigError(f"rank is {rank}, but must be below world_size, which is {world_size}. Set both.")
    return rank or 0, world_size


def gather_states(state: Any, group: Any = None) -> list[Any]:
    """Every rank's `state`, on every rank, under Horovod or torch.distributed. All ranks must call it.

    It takes a loader, or any plain value, such as what `state_dict()` or `stats()` returned.
    """
    state = state.state_dict() if hasattr(state, "state_dict") else state
    if group is None and (horovod := _horovod()):
        return list(horovod.allgather_object(state))
    if not _has_process_group():
        return [state]
    states: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(states, state, group)
    return states


def _found() -> Iterator[tuple[str, int | None, int | None]]:
    if horovod := _horovod():
        yield "Horovod", horovod.rank(), horovod.size()
    if _has_process_group():
        yield "torch.distributed", dist.get_rank(), dist.get_world_size()
    # A batch script sees the job's task count, though it is a single process until it calls srun.
    in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    for rank, size in _LAUNCHERS:
        if os.environ.get(rank) and not (rank == "SLURM_PROCID" and in_batch_script):
            yield size, _variable(rank), _variable(size)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text) if text else None


def _horovod() -> Any:
    """Horovod, if the user's program has imported and initialised it. It is never imported here."""
    horovod = sys.modules.get("horovod.torch")
    return horovod if horovod and horovod.is_initialized() else None


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
