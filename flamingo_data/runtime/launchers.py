"""What a launcher's environment variables say about this process's rank."""

from __future__ import annotations

import os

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


def launched_as() -> tuple[str, int | None, int | None]:
    """The variable that holds the world size, the rank, and the world size; None where nothing says."""
    found = [
        (size, _variable(rank), _variable(size))
        for rank, size in _LAUNCHERS
        if not (rank == "SLURM_PROCID" and _is_alone_in_slurm())
    ]
    # Job scripts export WORLD_SIZE and leave the rank to Slurm or MPI. A rank among another number is not ours.
    world_size = _variable("WORLD_SIZE")
    ranked = [each for each in found if each[1] is not None and world_size in (None, each[2])]
    if not ranked:
        return "WORLD_SIZE", None, world_size
    return next((each for each in ranked if each[2] and each[1] == ranked[0][1]), ranked[0])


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
