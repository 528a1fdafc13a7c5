"""What a batch costs with many sources, and what a skipped batch costs beside a delivered one."""

from __future__ import annotations

import sys
import time
from typing import Any

from benchmarks.balance import mixed_chats
from benchmarks.chats import chat_data, qwen3
from benchmarks.packed_resume import Cost, cost_of
from benchmarks.setting import SIDE, DataSet, Rows, Setting, cpu_seconds, load_tokenizer
from flamingo_data import Loader

_SOURCES = (20, 200)
_WARM_UP_BATCHES, _BATCHES = 20, 60


def measure(setting: Setting) -> Rows:
    captions = next(data for data in setting.sets if data.kind == "image_text")
    costs = {}
    for count in _SOURCES:
        with _captions(setting, captions, count) as loader:
            cost_of(batches := iter(loader), _WARM_UP_BATCHES)
            costs[f"captions, {count} sources"] = cost_of(batches, _BATCHES)
    chats = mixed_chats(qwen3(setting.tokenizer), chat_data(setting), batch_size=4, workers=setting.workers)
    for name, loader in ("captions", _captions(setting, captions, 1)), ("packed chats", chats):
        with loader:
            cost_of(batches := iter(loader), 2)
            costs[name] = cost_of(batches, _BATCHES // 3)
            costs[f"{name}, skipped"] = _skipping(loader)
    return [
        {"batch of": name, "ms": 1000 * cost.seconds, "CPU ms": 1000 * cost.cpu_seconds} for name, cost in costs.items()
    ]


def _captions(setting: Setting, data: DataSet, sources: int) -> Loader:
    keys: dict[str, Any] = {"task": "caption", "batch_size": data.batch_size, "batches_per_epoch": sys.maxsize}
    keys["sources"] = [
        {"name": str(number), "shards": data.shards, "weight": 1 + number % 3} for number in range(sources)
    ]
    return Loader.from_config(keys, load_tokenizer(setting.tokenizer), {"size": SIDE}, workers=setting.workers)


def _skipping(loader: Loader) -> Cost:
    loader.skip(_WARM_UP_BATCHES)
    began, cpu = time.perf_counter(), cpu_seconds()
    loader.skip(_BATCHES)
    return Cost((time.perf_counter() - began) / _BATCHES, (cpu_seconds() - cpu) / _BATCHES)
