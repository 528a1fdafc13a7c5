"""Checks a loader's rank and settings against the job's, since a wrong one would silently repeat samples."""

from __future__ import annotations

import json
import os
import traceback
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from flamingo_data.errors import ConfigError
from flamingo_data.order.layout import Layout
from flamingo_data.runtime import ranks

NOT_A_DATASET = (
    "A Loader makes whole batches in its own order, so it cannot be indexed or given to a DataLoader. Iterate it "
    "directly, or use the adapter in flamingo_data.integrations: transformers.Trainer, accelerate.prepare, "
    "lightning.DataModule or open_clip.get_data."
)
_made_at: Counter[int] = Counter()


def name_by_caller() -> str:
    """A name from the call stack, which is the same for a loader on all ranks.

    A counter would not be, if one rank makes an extra loader.
    """
    calls = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    place = zlib.crc32(repr(calls).encode())
    _made_at[place] += 1
    return f"{place}/{_made_at[place]}"


def store_key(*parts: str) -> str:
    """A key in torch.distributed's store for this attempt of the job."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives a restart.
    return "/".join(["flamingo_data", str(attempt), *parts])


class Membership:
    def __init__(self, rank: int | None, world_size: int | None, group: Any) -> None:
        """The arguments are the user's, with None for what was left to be found."""
        self._rank, self._world_size, self.group = rank, world_size, group
        self._checked_in: tuple[int, bool] | None = None
        self._name = name_by_caller()

    def check(self, layout: Layout, fingerprint: Mapping[str, Any]) -> None:
        """Call it before each batch. It never waits for another rank."""
        circumstances = os.getpid(), ranks.has_process_group()
        if circumstances == self._checked_in:
            return
        if worker := get_worker_info():
            self._check_worker(layout, worker.id, worker.num_workers)
        elif ranks.has_process_group() or self._checked_in is None:
            self._check_rank(layout)
            if (
                layout.world_size > 1
                and ranks.has_process_group()
                and ranks.can_communicate(self.group, layout.world_size)
            ):
                self._compare(layout.rank, fingerprint)
        self._checked_in = circumstances

    def _check_worker(self, layout: Layout, worker: int, workers: int) -> None:
        if workers == 1:
            warnings.warn(
                "A DataLoader's worker iterates a copy of this Loader, so state_dict() does not see its progress. "
                "Iterate the Loader directly: it has workers of its own.",
                stacklevel=2,
            )
            return
        # A program may give each worker a rank of its own, in either order.
        ranks_per_worker, rest = divmod(layout.world_size, workers)
        if self._rank is None or rest or worker not in (layout.rank % workers, layout.rank // ranks_per_worker):
            raise ConfigError(
                f"This Loader runs in each of a DataLoader's {workers} workers, so every batch would come {workers} "
                "times. Iterate it directly and set its own workers, or use num_workers=0 and batch_size=None."
            )

    def _check_rank(self, layout: Layout) -> None:
        rank, world_size = ranks.find_rank(self._rank, self._world_size, self.group)
        if (rank, world_size) != (layout.rank, layout.world_size):
            raise ConfigError(
                f"This loader was made as rank {layout.rank} of {layout.world_size}, but the process has since become "
                f"rank {rank} of {world_size}. Make the loader after init_process_group, or set rank and world_size "
                "(world_size=1 to read all the data on this rank)."
            )

    def _compare(self, rank: int, fingerprint: Mapping[str, Any]) -> None:
        """The first rank to get here leaves its settings in the group's store, and each later one reads them."""
        key = store_key(ranks.name_of_group(self.group), self._name)
        own = json.dumps([rank, dict(fingerprint)])
        store = dist.distributed_c10d._get_default_store()
        try:
            first = store.compare_set(key, "", own)
        except RuntimeError as error:  # Without torchrun the store ends with rank 0, which waits for nobody.
            warnings.warn(
                f"Rank {rank} could not compare its settings with the other ranks', and reads its share anyway: the "
                f"process group's store is gone ({error}). If rank 0 finished first, end the program with "
                "torch.distributed.barrier().",
                stacklevel=6,
            )
        else:
            ranks.refuse_disagreement(*json.loads(first), *json.loads(own))
