"""How far one rank scales: what more processes give a task in pure Python, and the work that they cannot share.

That serial work is what holds the GIL of the coordinator, or of the trainer's process. A profiling timer interrupts
whichever thread is running, and asks it. The clock would also count a holder that waits for a core.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import statistics
import subprocess
import time
from itertools import islice

import psutil

from benchmarks.setting import DataSet, Rows, Setting
from flamingo_data import Loader, Sample, Task

_SAMPLER = """
#include <signal.h>
#include <sys/time.h>
int PyGILState_Check(void);
static long *ticks;
static void tick(int number) { __atomic_fetch_add(ticks + !!PyGILState_Check(), 1, __ATOMIC_RELAXED); }
void sample(long *without_and_with_gil, int microseconds) {
    ticks = without_and_with_gil;
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, 0);
    setitimer(ITIMER_PROF, &(struct itimerval){{0, microseconds}, {0, microseconds}}, 0);
}
"""
_PROCESSES = 2
_TRAINER, _COORDINATOR = 0, _PROCESSES + 1  # In the order in which they start.


class PurePython(Task):
    def prepare(self, sample: Sample) -> int:
        state = len(sample.key) + int(sample.random("start") * 1000)
        for step in range(20_000):
            state = (state * 31 + step) % 1_000_003
        return state


def measure(setting: Setting) -> Rows:
    sampler = _Sampler(setting)
    return [{"data": data.name, **_speed_up(setting, data), **_serial(setting, data, sampler)} for data in setting.sets]


def _speed_up(setting: Setting, data: DataSet) -> dict[str, float]:
    def run(processes: int) -> tuple[float, list[list[int]]]:
        keys = {"sources": data.shards, "batch_size": 64, "batches_per_epoch": 10**9, "workers": _PROCESSES}
        with Loader.from_config(keys, task=PurePython(), processes=processes) as loader:
            list(islice(loader, 3))
            began = time.perf_counter()
            batches = [batch.tolist() for batch in islice(loader, max(1, int(10 * setting.seconds)))]
            return time.perf_counter() - began, batches

    rounds = [(run(1), run(_PROCESSES)) for _ in range(setting.rounds)]
    assert all(one[1] == many[1] for one, many in rounds), "the number of processes changed the batches"
    return {"pure Python, 2 processes over 1": statistics.median(one[0] / many[0] for one, many in rounds)}


class _Sampler:
    def __init__(self, setting: Setting) -> None:
        setting.scratch.mkdir(parents=True, exist_ok=True)
        library = setting.scratch / "sampler.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=_SAMPLER.encode(), check=True)
        self._library, self._forks, self._is_on = ctypes.CDLL(str(library)), 0, False
        self.ticks = ((ctypes.c_long * 2) * (_COORDINATOR + 1)).from_buffer(mmap.mmap(-1, mmap.PAGESIZE))
        os.register_at_fork(before=self._count_fork, after_in_child=self._set_timer)

    def switch(self, on: bool) -> None:
        self._forks, self._is_on = 0, on
        self._set_timer()

    def _count_fork(self) -> None:
        self._forks = min(self._forks + 1, _COORDINATOR)

    def _set_timer(self) -> None:
        self._library.sample(self.ticks[self._forks], 1000 * self._is_on)


def _serial(setting: Setting, data: DataSet, sampler: _Sampler) -> dict[str, float]:
    held: dict[int, list[float]] = {_TRAINER: [], _COORDINATOR: []}
    with setting.loader(data, workers=_PROCESSES, data_processes=_PROCESSES, data_start_method="fork") as loader:
        sampler.switch(on=True)
        batches = iter(loader)
        for _ in range(20):
            next(batches)
        youngest = max(psutil.Process().children(), key=lambda child: (child.create_time(), child.pid))
        processes = {_TRAINER: psutil.Process(), _COORDINATOR: youngest}
        for _ in range(setting.rounds):
            ctypes.memset(sampler.ticks, 0, ctypes.sizeof(sampler.ticks))
            before = {role: sum(process.cpu_times()[:2]) for role, process in processes.items()}
            samples, end = 0, time.perf_counter() + setting.seconds
            while time.perf_counter() < end:
                samples += len(next(batches)[0])
            for role, process in processes.items():
                share = sampler.ticks[role][1] / max(1, sum(sampler.ticks[role]))
                held[role].append(share * (sum(process.cpu_times()[:2]) - before[role]) / samples)
        sampler.switch(on=False)
    trainer, coordinator = (statistics.median(held[role]) for role in (_TRAINER, _COORDINATOR))
    return {
        "coordinator's GIL us/sample": 1e6 * coordinator,
        "trainer's GIL us/sample": 1e6 * trainer,
        "ceiling samples/s": 1 / max(trainer, coordinator, 1e-9),
    }
