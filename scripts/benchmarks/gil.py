"""The share of time for which the worker process holds its GIL, and the ceiling that this puts on one rank."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.setting import DataSet, Rows, Setting

_SAMPLES_PER_SECOND = 200


def measure(setting: Setting) -> Rows:
    py_spy = shutil.which("py-spy", path=Path(sys.executable).parent) or shutil.which("py-spy")
    if not py_spy:
        raise SystemExit("This part needs py-spy, and the right to attach to a process: pip install py-spy")
    setting.scratch.mkdir(parents=True, exist_ok=True)
    return [_measure(setting, data, py_spy) for data in setting.sets]


def _measure(setting: Setting, data: DataSet, py_spy: str) -> dict[str, object]:
    """One worker, so that no thread holds the GIL while it waits for a core."""
    others, profile = set(psutil.Process().children()), setting.scratch / "gil.txt"
    seconds = round(setting.seconds * setting.rounds)
    with setting.loader(data, workers=1) as loader:
        batches = iter(loader)
        for _ in range(10):
            next(batches)
        [worker] = set(psutil.Process().children()) - others
        options = ["--gil", "--nonblocking", "--format=raw", f"--rate={_SAMPLES_PER_SECOND}", f"--duration={seconds}"]
        command = [py_spy, "record", *options, f"--pid={worker.pid}", f"--output={profile}"]
        samples, began = 0, time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
            while spy.poll() is None:
                samples += len(next(batches)[0])
            rate = samples / (time.perf_counter() - began)
            report = spy.communicate()[0]
    # A stack that changed while it was read belongs to running Python, so those errors count as holding the GIL.
    held = sum(int(report.partition(word)[2].split()[0]) for word in ("Samples:", "Errors:"))
    share = held / (seconds * _SAMPLES_PER_SECOND)
    return {
        "data": data.name,
        "samples/s": rate,
        "GIL held %": 100 * share,
        "GIL us/sample": 1e6 * share / rate,
        "ceiling samples/s": rate / share,
    }
