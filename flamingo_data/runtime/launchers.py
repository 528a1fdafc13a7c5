"""What a launcher's environment variables say about this process's rank."""

from __future__ import annotations

import os
from typing import NamedTuple

from flamingo_data.errors import ConfigError

# Innermost launcher first: torchrun is often started by Slurm.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# Slurm numbers its batch, external and interactive steps down from 2**32.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Launch(NamedTuple):
    """This process's rank and the world size, each None if nothing says."""

    #: The variable or library that gave the world size, for messages.
    origin: str
    rank: int | None
    world_size: int | None


def launched_as() -> Launch:
    """Read the rank and the world size from the variables of torchrun, Horovod, MPI or Slurm."""
    found = [
        Launch(size, _variable(rank), _variable(size))
        for rank, size in _LAUNCHERS
        if not (rank == "SLURM_PROCID" and _is_alone_in_slurm())
    ]
    # Job scripts export WORLD_SIZE and leave the rank to Slurm or MPI. A rank that goes with another size is ignored.
    world_size = _variable("WORLD_SIZE")
    ranked = [each for each in found if each.rank is not None and world_size in (None, each.world_size)]
    if not ranked:
        return Launch("WORLD_SIZE", None, world_size)
    return next((each for each in ranked if each.world_size and each.rank == ranked[0].rank), ranked[0])


def _is_alone_in_slurm() -> bool:
    """A batch script or an interactive shell sees the job's task count, but is one process until it calls srun."""
    step = os.environ.get("SLURM_STEP_ID")
    if step is None:
        return "SLURM_JOB_ID" in os.environ
    # The tasks of an srun inside `srun --pty bash` inherit the variable, but not the terminal.
    has_terminal = "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, range(3)))
    return has_terminal or not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text) if text else None
