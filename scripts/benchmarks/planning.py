"""What a very large job costs each rank: the time to plan it, and the size of its state after ten changes."""

from __future__ import annotations

import json
import os
import time
from typing import Any

from benchmarks.generated import Keys, write_set
from benchmarks.setting import Rows, Setting
from flamingo_data import Loader
from flamingo_data.loader import LoaderControl

_SHARDS, _RANKS, _CHANGES = 250_000, 4_096, 10


def measure(setting: Setting) -> Rows:
    folder = setting.scratch / "planning"
    models = write_set(folder / "models", [1000] * 5, 500_000)
    shards = [str(folder / f"{number:06d}.tar") for number in range(_SHARDS)]
    for number in range(len(os.listdir(folder)) - 1, _SHARDS):
        os.symlink(f"models/{os.path.basename(models[number % len(models)])}", shards[number])

    def loader(sources: Any, world_size: int) -> Loader:
        keys = {"task": Keys(), "batch_size": 64, "batches_per_epoch": 10**6, "workers": 0, "on_change": "continue"}
        return Loader.from_config(keys, sources=sources, rank=0, world_size=world_size)

    began = time.perf_counter()
    current = loader(f"{folder}/{{000000..{_SHARDS - 1}}}.tar", _RANKS)
    probed = len(LoaderControl(current).phase.sources[0].marks)
    row = {"shards": _SHARDS, "ranks": _RANKS, "planning s": time.perf_counter() - began, "shards asked": probed}
    for change in range(_CHANGES):
        next(iter(current))
        states = _all_ranks_like(current)
        current.close()
        del shards[change * 20_011 : change * 20_011 + 3]
        current, began = loader(shards, _RANKS - 8 * (change % 3) - 1), time.perf_counter()
        current.load_state_dict(states)
    changing = time.perf_counter() - began
    with current:
        next(iter(current))
        return [{**row, "a change s": changing, "state kB": len(json.dumps(current.state_dict())) / 1000}]


def _all_ranks_like(loader: Loader) -> list[dict[str, Any]]:
    """Thousands of ranks do not fit on one machine, so every lane is taken to stand where rank 0's first does."""
    own, layout = loader.state_dict(), LoaderControl(loader).layout
    lanes = (range(rank, layout.lanes, layout.world_size) for rank in range(layout.world_size))
    return [{**own, "lanes": dict.fromkeys(map(str, each), own["lanes"]["0"])} for each in lanes]
