"""The share of the worker process's CPU time that holds the GIL, and the ceiling that this puts on one rank.

A profiling timer interrupts whichever thread is running, and asks it. Looking from outside, by the clock, would also
count a holder that waits for one of this machine's few cores.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import statistics
import subprocess
import time
from typing import Any

import psutil

from benchmarks.setting import DataSet, Rows, Setting

_SAMPLER = """
#include <signal.h>
#include <sys/time.h>
int PyGILState_Check(void);
static long *ticks;
static void tick(int number) { __atomic_fetch_add(ticks + !!PyGILState_Check(), 1, __ATOMIC_RELAXED); }
void start(long *without_and_with_gil) {
    ticks = without_and_with_gil;
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, 0);
    setitimer(ITIMER_PROF, &(struct itimerval){{0, 1000}, {0, 1000}}, 0);
}
"""


def measure(setting: Setting) -> Rows:
    setting.scratch.mkdir(parents=True, exist_ok=True)
    library = setting.scratch / "sampler.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=_SAMPLER.encode(), check=True)
    ticks = (ctypes.c_long * 2).from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
    samplers = [ctypes.CDLL(str(library))]
    os.register_at_fork(after_in_child=lambda: [sampler.start(ticks) for sampler in samplers])
    try:
        return [_measure(setting, data, ticks) for data in setting.sets]
    finally:
        samplers.clear()


def _measure(setting: Setting, data: DataSet, ticks: Any) -> dict[str, object]:
    others, rounds = set(psutil.Process().children()), []
    with setting.loader(data, data_start_method="fork") as loader:
        batches = iter(loader)
        for _ in range(20):
            next(batches)
        [worker] = set(psutil.Process().children()) - others
        for _ in range(setting.rounds):
            ticks[:] = 0, 0
            samples, cpu, end = 0, sum(worker.cpu_times()[:2]), time.perf_counter() + setting.seconds
            while time.perf_counter() < end:
                samples += len(next(batches)[0])
            rounds.append((ticks[1] / sum(ticks), (sum(worker.cpu_times()[:2]) - cpu) / samples))
    held = statistics.median(share * seconds for share, seconds in rounds)
    return {
        "data": data.name,
        "worker CPU us/sample": 1e6 * statistics.median(seconds for _, seconds in rounds),
        "under the GIL %": 100 * statistics.median(share for share, _ in rounds),
        "GIL us/sample": 1e6 * held,
        "ceiling samples/s": 1 / held,
    }
