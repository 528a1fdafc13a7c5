"""What the loader costs a trainer that it can keep up with: the wait in `next()`, and the slowing of Python code."""

from __future__ import annotations

import statistics
import sys
import time
from itertools import islice

import psutil

from benchmarks.setting import DataSet, Rows, Setting

_STEPS_PER_EPOCH, _EPOCHS = 6, 3
# A step takes as long as this many batches would on one worker, so the loader keeps half of one core busy.
_STEP_IN_BATCHES = 2
_BUSY_PROGRAM = "import os, zlib\nwhile True: zlib.compress(os.urandom(9999).hex().encode())"


def measure(setting: Setting) -> Rows:
    return [_measure(setting, data) for data in setting.sets]


def _measure(setting: Setting, data: DataSet) -> dict[str, object]:
    with setting.loader(data, workers=1) as loader:
        arrivals = [time.perf_counter() for _ in islice(loader, 20)]
    step_seconds = _STEP_IN_BATCHES * (arrivals[-1] - arrivals[9]) / 10
    turns = int(1e6 * step_seconds / _python_loop(10**6))

    waits: list[float] = []
    boundary_waits, slowdowns, stopped = [], [], []
    epoch = {f"train_num_samples_{name}": _STEPS_PER_EPOCH * data.batch_size for name in ("laion", "mmc4")}
    with setting.loader(data, **epoch) as loader:
        for _ in loader:
            time.sleep(step_seconds)
        for _ in range(setting.rounds * _EPOCHS):
            time.sleep(4 * step_seconds)  # The loader fills its queues and falls idle.
            alone = [_python_loop(turns) for _ in range(_STEPS_PER_EPOCH // 2)]
            began, ran = time.perf_counter(), time.thread_time()
            for epoch_number in range(2):
                beside, asked = [], time.perf_counter()
                loader.set_epoch(loader.epoch + 1)
                for _ in loader:
                    waits.append(time.perf_counter() - asked)
                    beside.append(_python_loop(turns))
                    asked = time.perf_counter()
                if epoch_number:  # This boundary came with no pause before it.
                    boundary_waits.append(waits[-len(beside)])
            stopped.append(1 - (time.thread_time() - ran) / (time.perf_counter() - began))
            slowdowns.append(statistics.mean(beside) / statistics.mean(alone) - 1)
    return {
        "data": data.name,
        "step ms": 1000 * step_seconds,
        "median wait ms": 1000 * statistics.median(waits),
        "at epoch start ms": 1000 * statistics.median(boundary_waits),
        "longest wait ms": 1000 * max(waits),
        "Python slowed by %": 100 * statistics.median(slowdowns),
        "trainer not running %": 100 * statistics.median(stopped),
        "slowed by any busy process %": 100 * _slowdown_beside_a_stranger(turns, setting.rounds * _EPOCHS),
    }


def _slowdown_beside_a_stranger(turns: int, rounds: int) -> float:
    """The control. Cores that share hardware slow one another, whatever runs on them."""
    busy = psutil.Popen([sys.executable, "-c", _BUSY_PROGRAM])
    slowdowns = []
    try:
        for _ in range(rounds):
            beside = sum(_python_loop(turns) for _ in range(_STEPS_PER_EPOCH))
            busy.suspend()
            slowdowns.append(beside / sum(_python_loop(turns) for _ in range(_STEPS_PER_EPOCH)) - 1)
            busy.resume()
    finally:
        busy.kill()
        busy.wait()
    return statistics.median(slowdowns)


def _python_loop(turns: int) -> float:
    start, total = time.perf_counter(), 0
    for number in range(turns):
        total += number & 3
    return time.perf_counter() - start
