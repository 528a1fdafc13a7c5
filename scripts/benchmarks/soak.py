"""Memory and open files over a long run, with ten times the data, and through pipes, whose windows are in memory."""

from __future__ import annotations

import gc
import time
from dataclasses import replace

from benchmarks.setting import DataSet, Rows, Setting, load_tokenizer, memory_mb, process_tree, processor

_SECONDS_BETWEEN_LOOKS = 1


def measure(setting: Setting) -> Rows:
    processor()
    load_tokenizer(setting.tokenizer)
    rows = []
    for data in setting.sets:
        large = data.repeated(10, setting.scratch / "soak" / data.name)
        piped = replace(large, name=f"{large.name}, piped", shards=[f"pipe:cat '{shard}'" for shard in large.shards])
        short = min(setting.soak_seconds, 30)
        rows += [_soak(setting, data, short), _soak(setting, piped, short), _soak(setting, large, setting.soak_seconds)]
    return rows


def _soak(setting: Setting, data: DataSet, seconds: float) -> dict[str, object]:
    looks: list[tuple[float, int]] = []
    with setting.loader(data, dataset_resampled=False) as loader:
        gc.collect()
        before, began = memory_mb(), time.perf_counter()
        for _ in loader:
            if time.perf_counter() - began > len(looks) * _SECONDS_BETWEEN_LOOKS:
                looks.append((memory_mb() - before, sum(process.num_fds() for process in process_tree()[:2])))
            if time.perf_counter() - began > seconds:
                break
        samples = loader.stats()["delivered"]
    third = max(1, len(looks) // 3)
    (early_mb, early_files), (late_mb, late_files) = (map(max, zip(*part)) for part in (looks[:third], looks[-third:]))
    return {
        "data": data.name,
        "seconds": seconds,
        "samples": samples,
        "added MB, first third": early_mb,
        "added MB, last third": late_mb,
        "open files, first third": early_files,
        "open files, last third": late_files,
    }
