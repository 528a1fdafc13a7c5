"""How near the order comes to a true permutation, on samples of 30 kB and of 500 kB."""

from __future__ import annotations

import random
import statistics
from collections.abc import Sequence
from itertools import islice

from scipy.stats import spearmanr

from benchmarks.generated import Keys, write_set
from benchmarks.setting import Rows, Setting
from flamingo_data import Loader

Batch = Sequence[tuple[int, int]]

_UNEVEN = [round(400 * 0.87**step) + 20 for step in range(20)] * 3
# Each is the samples of its shards, its ranks and its batch size.
_CASES = {
    "5 shards": ([2000] * 5, 1, 64),
    "44 shards": ([400] * 44, 8, 64),
    "44 shards, batch 7": ([400] * 44, 8, 7),
    "60 uneven shards": (_UNEVEN, 8, 16),
    "60 uneven shards, 32 ranks": (_UNEVEN, 32, 8),
}


def measure(setting: Setting) -> Rows:
    return [
        {"data": name, "kB": size // 1000, **_one_pass(setting, size, *case)}
        for size in (30_000, 500_000)
        for name, case in _CASES.items()
    ]


def _one_pass(setting: Setting, size: int, counts: list[int], ranks: int, batch_size: int) -> dict[str, float]:
    shards = write_set(setting.scratch / "order" / f"{size}-{len(counts)}", counts, size)
    steps = sum(counts) // (ranks * batch_size)
    keys = {"task": Keys(), "sources": shards, "batch_size": batch_size, "batches_per_epoch": steps, "workers": 0}
    by_rank = [list(Loader.from_config(keys, rank=rank, world_size=ranks)) for rank in range(ranks)]
    batches: list[Batch] = [batch for step in zip(*by_rank) for batch in step]
    stream = [sample for batch in batches for sample in batch]

    every = [(shard, place) for shard, count in enumerate(counts) for place in range(count)]
    shuffled = iter(random.Random(0).sample(every, len(every)))
    ideal = [list(islice(shuffled, batch_size)) for _ in batches]
    neighbours = sum(not {(s, p - 1), (s, p + 1)}.isdisjoint(batch) for batch in batches for s, p in batch)
    return {
        "ranks": ranks,
        "shards in a batch, % of a permutation's": 100 * _shards(batches) / _shards(ideal),
        "with a neighbour %": 100 * neighbours / len(stream),
        "rank correlation": float(spearmanr([p / counts[s] for s, p in stream], range(len(stream)))[0]),
        "distinct %": 100 * len(set(stream)) / len(stream),
    }


def _shards(batches: Sequence[Batch]) -> float:
    return statistics.fmean(len({shard for shard, _ in batch}) for batch in batches)
