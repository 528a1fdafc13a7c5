"""The time to the first batch from deep inside large shards, against a cold start."""

from __future__ import annotations

import shutil
import statistics
import time
from itertools import islice
from typing import Any

from benchmarks.setting import DataSet, Rows, Setting
from flamingo_data.common.limits import MB

_LANES, _DEPTH = 4, 0.85


def measure(setting: Setting) -> Rows:
    return [_measure(setting, data) for data in setting.sets]


def _measure(setting: Setting, data: DataSet) -> dict[str, object]:
    folder = setting.scratch / "resume"
    folder.mkdir(parents=True, exist_ok=True)
    joined = folder / "joined"
    with open(joined, "wb") as out:
        for shard in data.shards[:4]:
            with open(shard, "rb") as file:
                shutil.copyfileobj(file, out)
    large, size = DataSet(data.name, data.kind, [str(joined)]).repeated(_LANES, folder), joined.stat().st_size

    with setting.loader(large) as loader:
        for _ in loader:
            if loader.stats()["bytes_read"] > _DEPTH * _LANES * size:
                break
            state, depth = loader.state_dict(), loader.stats()["bytes_read"] / _LANES
        following = next(iter(_resumed(setting, large, loader.state_dict())))
        assert following[0].equal(next(iter(loader))[0])

    def first_batch(saved: Any) -> float:
        with _resumed(setting, large, saved) as loader:
            began = time.perf_counter()
            list(islice(loader, 1))
            return time.perf_counter() - began

    cold, deep = map(statistics.median, zip(*((first_batch(None), first_batch(state)) for _ in range(setting.rounds))))
    shutil.rmtree(folder)
    sizes = {"shard MB": size / MB, "read before MB": depth / MB}
    return {"data": data.name, **sizes, "cold s": cold, "resumed s": deep, "ratio": deep / cold}


def _resumed(setting: Setting, data: DataSet, state: Any) -> Any:
    loader = setting.loader(data)
    if state:
        loader.load_state_dict(state)
    return loader
