"""What the first batch of 4 packed rows costs, from a cold start and after a resume, in steps of a running loader."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable, NamedTuple

from benchmarks.balance import mixed_chats
from benchmarks.chats import ROW_TOKENS, chat_data, loader, qwen3
from benchmarks.setting import Rows, Setting, cpu_seconds
from flamingo_data import Loader

_BATCH_SIZE = 4
#: A whole block, whose steps differ in cost.
_STEPS = 64


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


def measure(setting: Setting) -> Rows:
    folder, processor = chat_data(setting), qwen3(setting.tokenizer)
    keys = {"batch_size": _BATCH_SIZE, "workers": setting.workers}
    long_rows = {"max_tokens": 16 * ROW_TOKENS}
    cases = {
        "chats, 8k": (partial(mixed_chats, processor, folder, **keys), _STEPS),
        "text chats, 128k": (partial(loader, processor, folder, "texts", packing=long_rows, **keys), _STEPS // 16),
    }
    rows = []
    for case, (make, steps) in cases.items():
        rounds = [_measure(partial(make, seed=seed), steps) for seed in range(setting.rounds)]
        rows.append({"rows": case, **{name: statistics.median(each[name] for each in rounds) for name in rounds[0]}})
    return rows


def cost_of(batches: Iterator[Any], count: int) -> Cost:
    """Of one batch, as the mean of so many."""
    began, cpu = time.perf_counter(), cpu_seconds()
    for _ in range(count):
        next(batches)
    return Cost((time.perf_counter() - began) / count, (cpu_seconds() - cpu) / count)


def _measure(make: Callable[[], Loader], steps: int) -> dict[str, float]:
    with make() as packed:
        cold = cost_of(batches := iter(packed), 1)
        cost_of(batches, 1)
        step, began = cost_of(batches, steps), time.perf_counter()
        state = json.dumps(packed.state_dict())
        saving = time.perf_counter() - began
    with make() as packed:
        resumed = cost_of(_resuming(packed, state), 1)
    return {
        "step s": step.seconds,
        "first batch s": cold.seconds,
        "resumed s": resumed.seconds,
        "resumed, in steps": resumed.seconds / step.seconds,
        "in steps of CPU": resumed.cpu_seconds / step.cpu_seconds,
        "state kB": len(state) / 1000,
        "state ms": 1000 * saving,
    }


def _resuming(packed: Loader, state: str) -> Iterator[Any]:
    packed.load_state_dict(json.loads(state))
    yield from packed
