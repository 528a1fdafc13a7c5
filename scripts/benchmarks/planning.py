"""What a very large job costs each rank before it reads anything."""

from __future__ import annotations

import statistics
import time

from benchmarks.setting import Rows, Setting
from flamingo_data import Loader, Sample, Task
from flamingo_data.order.shards import ShuffledShards

_SHARDS, _RANKS, _LANES = 250_000, 4_096, 4 * 4_096


class _Keys(Task):
    def prepare(self, sample: Sample) -> str:
        return sample.key


def measure(setting: Setting) -> Rows:
    def plan(rank: int) -> float:
        began = time.perf_counter()
        shards = f"{setting.scratch}/{{000000..{_SHARDS - 1}}}.tar"
        Loader(task=_Keys(), sources=shards, batch_size=64, batches_per_epoch=1, rank=rank, world_size=_RANKS)
        for lane in range(rank, _LANES, _RANKS):
            ShuffledShards(_SHARDS, _LANES, str(rank), 1, 1).slice_at(lane, 0)
        return time.perf_counter() - began

    return [{"shards": _SHARDS, "ranks": _RANKS, "seconds": statistics.median(map(plan, range(setting.rounds)))}]
