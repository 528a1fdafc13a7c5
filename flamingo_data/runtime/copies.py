"""Refuses to repeat an epoch that a `DataLoader`'s worker has delivered from its copy of a loader."""

from __future__ import annotations

import ctypes
import os
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any

from torch.utils.data import get_worker_info

from flamingo_data.errors import ConfigError


class WorkerCopies:
    """A worker's progress ends with it, so the next one would begin where the original loader still stands."""

    def __init__(self) -> None:
        #: The worker that has finished an epoch since the position was last set, or 0. All copies share it.
        self._finished_by = RawValue(ctypes.c_int, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only a process that is being started can take shared memory along. Any other copy is a loader of its own.
        return WorkerCopies, (), vars(self) if get_spawning_popen() else None

    def before_batch(self) -> None:
        if self._finished_by.value not in (0, os.getpid()):
            raise ConfigError(
                "A DataLoader's worker has delivered this epoch from its copy of the Loader, so the same batches would "
                "come again. Iterate the Loader directly, set persistent_workers=True, or call set_epoch first."
            )

    def epoch_finished(self) -> None:
        if get_worker_info():
            self._finished_by.value = os.getpid()

    def position_set(self) -> None:
        """The user has chosen where to go on, which may well be an epoch that was delivered."""
        self._finished_by.value = 0
