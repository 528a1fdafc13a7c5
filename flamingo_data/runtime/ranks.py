"""Which rank this process is, and what ranks tell each other.

A `group` is the data-parallel `ProcessGroup`, a `DeviceMesh`, or None for all processes.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from flamingo_data.errors import ConfigError, StateError
from flamingo_data.runtime.launchers import Launch, launched_as

_DATA_DIMENSIONS = ("dp", "dp_replicate", "dp_shard", "ddp", "fsdp", "replicate", "shard", "data", "data_parallel")
_MODEL_DIMENSIONS = ("tp", "pp", "cp", "sp", "tensor_parallel")
_gloo_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def find_rank(rank: int | None = None, world_size: int | None = None, group: Any = None) -> tuple[int, int]:
    """Return the rank and the world size.

    What is not given comes from `group`, or else from Horovod, torch.distributed or a launcher's variables.
    """
    if group is not None:
        _, own, size = _found(group)
        if rank not in (None, own) or world_size not in (None, size):
            raise ConfigError(f"In its group this process is rank {own} of {size}. Leave rank and world_size unset.")
        rank, world_size = own, size
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        where, found_rank, found_size = _found()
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


def process_group(group: Any) -> Any:
    """`group` as torch.distributed's functions take it."""
    if group is None or (has_process_group() and isinstance(group, dist.ProcessGroup)):
        return group
    if not hasattr(group, "get_group"):
        raise ConfigError(
            f"group must be the data-parallel ProcessGroup that this process is in, or a DeviceMesh, not {group!r}."
        )
    names = tuple(group.mesh_dim_names or ())
    if group.ndim == 1 and not set(names) & set(_MODEL_DIMENSIONS):
        return group.get_group(0)
    data = [name for name in names if name in _DATA_DIMENSIONS]
    if len(data) == 1 and set(names) <= {*data, *_MODEL_DIMENSIONS}:
        return group.get_group(data[0])
    raise ConfigError(
        f"group is a mesh with the dimensions {names or group.ndim}. Pass the one along which the data differs, such "
        "as mesh['dp'] or mesh['dp_replicate', 'dp_shard']._flatten(). If there is none, set world_size=1."
    )


def can_communicate(group: Any, world_size: int) -> bool:
    """Whether a collective over `group` reaches exactly the `world_size` ranks of a loader."""
    # A DataLoader's worker has a copy of its parent's connections, which it must not use.
    return _is_connected(group) and get_worker_info() is None and _found(group).world_size == world_size


def all_ranks(flag: bool, group: Any = None) -> bool:
    """Whether `flag` is true on every rank. All ranks must call it."""
    false_count = torch.tensor([int(not flag)])
    if horovod := horovod_for(group):
        return not horovod.allreduce(false_count, op=horovod.Sum).item()
    dist.all_reduce(false_count, group=_on_cpu(group))
    return not false_count.item()


def gather_states(state: Any, group: Any = None) -> list[Any]:
    """Every rank's `state`, on every rank, under Horovod or torch.distributed. All ranks must call it.

    It takes a loader, or any plain value, such as what `state_dict()` or `stats()` returned. `group` is the
    data-parallel `ProcessGroup` or `DeviceMesh`; by default the loader's, or else all processes.
    """
    group = getattr(state, "data_parallel_group", None) if group is None else group
    state = state.state_dict() if hasattr(state, "state_dict") else state
    if not _is_connected(group):
        if len(state["lanes"]) < state["num_lanes"] if _is_loader_state(state) else (launched_as().world_size or 1) > 1:
            raise StateError(
                "gather_states cannot reach the other ranks: there is no process group. Initialise torch.distributed "
                "or Horovod first, or let each rank save its own state_dict()."
            )
        return [state]
    if horovod := horovod_for(group):
        states = list(horovod.allgather_object(state))
    else:
        states = [None] * dist.get_world_size(process_group(group))
        dist.all_gather_object(states, state, process_group(group))
    if all(_is_loader_state(each) and len(each["lanes"]) < each["num_lanes"] for each in states):
        for rank, other in enumerate(states):
            refuse_disagreement(0, states[0]["fingerprint"], rank, other["fingerprint"])
    return states


def refuse_disagreement(rank: int, fingerprint: Mapping[str, Any], other_rank: int, other: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if two ranks' fingerprints differ, since samples would then repeat and go missing."""
    for name in {**fingerprint, **other}:
        if "task." not in name and fingerprint.get(name) != other.get(name):
            raise ConfigError(
                f"The ranks disagree on {name}: rank {rank} has {fingerprint.get(name)!r}, rank {other_rank} has "
                f"{other.get(name)!r}. Give all ranks the same seed, shards and weights; the loader splits the data."
            )


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def horovod_for(group: Any) -> Any:
    """Horovod, if no group is given and the user's program has initialised it. It is never imported here."""
    horovod = sys.modules.get("horovod.torch")
    return horovod if group is None and horovod and horovod.is_initialized() else None


def name_of_group(group: Any) -> str:
    members = dist.get_process_group_ranks(process_group(group) or dist.group.WORLD)
    return f"{members[0]}-{members[-1]}"


def _is_connected(group: Any) -> bool:
    return group is not None or has_process_group() or bool(horovod_for(group))


def _is_loader_state(value: Any) -> bool:
    return isinstance(value, Mapping) and {"fingerprint", "lanes", "num_lanes"} <= value.keys()


def _found(group: Any = None) -> Launch:
    if horovod := horovod_for(group):
        return Launch("Horovod", horovod.rank(), horovod.size())
    if group is not None or has_process_group():
        group = process_group(group)
        return Launch("torch.distributed", dist.get_rank(group), dist.get_world_size(group))
    return launched_as()


def _on_cpu(group: Any) -> Any:
    """A gloo group of the same ranks. Reading NCCL's answer would wait for all the work queued on the GPU."""
    group = process_group(group) or dist.group.WORLD
    if "gloo" in dist.get_backend_config(group):
        return group
    if group not in _gloo_groups:
        ranks = dist.get_process_group_ranks(group)
        is_part = len(ranks) < dist.get_world_size()
        _gloo_groups[group] = dist.new_group(ranks, _timeout_of(group), "gloo", use_local_synchronization=is_part)
    return _gloo_groups[group]


def _timeout_of(group: Any) -> timedelta:
    """The group's timeout, which torch does not expose. A backend without options, such as MPI, has none."""
    backends = map(group._get_backend, group._device_types)
    timeouts = [backend.options._timeout for backend in backends if hasattr(backend, "options")]
    return max(timeouts, default=dist.constants.default_pg_timeout)
