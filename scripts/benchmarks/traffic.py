"""What the order asks of S3 on loopback: bytes and requests, and memory, threads and files with many sources."""

from __future__ import annotations

from itertools import islice
from typing import Any

import psutil

from benchmarks.generated import Keys, write_set
from benchmarks.setting import Rows, Setting
from benchmarks.stores import s3_server
from flamingo_data import Loader, sum_stats
from flamingo_data.common.limits import MB

_RANKS, _RANKS_RUN, _PASSES = 8, 2, 4


def measure(setting: Setting) -> Rows:
    root, rows = setting.scratch / "traffic", []
    sets = {30_000: [2000] * 4, 500_000: [500] * 4}
    for size, counts in sets.items():
        write_set(root / f"size{size}", counts, size)
    with s3_server(root) as options:
        for size, counts in sets.items():
            keys = {"task": Keys(), "storage_options": options, "workers": 2}
            shards = f"s3://size{size}/{{00000..00003}}.tar"
            rows.append({"kB": size // 1000, "sources": 1, **_fetched(keys, shards, sum(counts))})
            rows += [{"kB": size // 1000, "sources": count, **_held(keys, shards, count)} for count in (25, 200)]
    return rows


def _fetched(keys: dict[str, Any], shards: str, samples: int) -> dict[str, float]:
    """The blocks that are open at the end count as fetched, as does the first look. Both weigh less with time."""
    stats: list[list[Any]] = [[] for _ in range(_PASSES)]
    for rank in range(_RANKS_RUN):
        sizes = {"batch_size": 8, "batches_per_epoch": samples // (8 * _RANKS), "rank": rank, "world_size": _RANKS}
        with Loader.from_config({**keys, **sizes}, sources=shards) as loader:
            for so_far in stats:
                list(loader)
                so_far.append(loader.stats())
    first, *_, total = map(sum_stats, stats)
    return {
        f"fetched / used, {_PASSES} passes": total["bytes_fetched"] / total["bytes_read"],
        "first pass": first["bytes_fetched"] / first["bytes_read"],
        "requests / GB": total["requests"] / total["bytes_read"] * 1e9,
    }


def _held(keys: dict[str, Any], shards: str, count: int) -> dict[str, float]:
    sources, others = (
        [{"name": str(number), "shards": shards} for number in range(count)],
        set(psutil.Process().children()),
    )
    peaks = []
    with Loader.from_config(keys, sources=sources, batch_size=64, batches_per_epoch=10**6) as loader:
        for _ in islice(loader, 30):
            [child] = set(psutil.Process().children()) - others
            peaks.append((child.memory_full_info().uss / MB, child.num_threads(), child.num_fds()))
    return dict(zip(("coordinator MB", "threads", "open files"), map(max, zip(*peaks))))
