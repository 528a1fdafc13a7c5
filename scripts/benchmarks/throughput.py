"""Steady-state speed. Each loader lives in a process of its own, and they take turns."""

from __future__ import annotations

import gc
import multiprocessing
import os
import statistics
import sys
import time
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.contenders import BASELINE, CONTENDERS
from benchmarks.setting import DataSet, Rows, Setting, cpu_seconds, load_tokenizer, memory_mb, processor

_WARM_UP_SECONDS = 2


def measure(setting: Setting) -> Rows:
    context = multiprocessing.get_context("spawn")
    runners: dict[str, Connection[Any, Any]] = {}
    for name in setting.contenders:
        if all((setting.peers / path).is_dir() for path in CONTENDERS[name].paths):
            runners[name], theirs = context.Pipe()
            with theirs:
                context.Process(target=_serve, args=(theirs, name, setting)).start()
            runners[name].recv()
        else:
            print(f"{name} is left out: run .ci/install-peers FOLDER, and pass --peers FOLDER.", file=sys.stderr)
    try:
        return [row for data in setting.sets for row in _compare(runners, data, setting.rounds)]
    finally:
        for runner in runners.values():
            runner.close()


def _compare(runners: dict[str, Connection[Any, Any]], data: DataSet, rounds: int) -> Rows:
    runs: dict[str, Rows] = {name: [] for name in runners if data.kind in CONTENDERS[name].kinds}
    for _ in range(rounds):
        for name in list(runs):
            try:
                runners[name].send(data)
                runs[name].append(runners[name].recv())
                print(f"{data.name} {name}: {runs[name][-1]['samples/s']:,.0f}/s", file=sys.stderr)
            except EOFError:  # DALI, for one, stops at a corrupt image.
                print(f"{name} failed on {data.name}, as shown above, and is left out from here on.", file=sys.stderr)
                del runs[name], runners[name]
    rows = []
    for name, results in runs.items():
        row: dict[str, Any] = {"data": data.name, "loader": name}
        if BASELINE in runs:
            ratios = [ours["samples/s"] / theirs["samples/s"] for ours, theirs in zip(results, runs[BASELINE])]
            row.update({"speed-up": statistics.median(ratios), "range": f"{min(ratios):.2f}-{max(ratios):.2f}"})
        rows.append({**row, **{key: statistics.median(result[key] for result in results) for key in results[0]}})
    return rows


def _serve(connection: Connection[Any, Any], name: str, setting: Setting) -> None:
    sys.path[1:1] = [str(setting.peers / path) for path in CONTENDERS[name].paths]
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")  # As torchrun sets it.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    multiprocessing.set_start_method("fork", force=True)
    processor()
    load_tokenizer(setting.tokenizer)
    connection.send("ready")
    imported = False
    try:
        while True:
            data = connection.recv()
            if not imported:  # Imports do not belong in the time to the first batch.
                with closing(CONTENDERS[name].batches(setting, data)) as batches:
                    imported = bool(next(batches))
            result = _run(name, setting, data)
            gc.collect()
            connection.send(result)
    except EOFError:
        pass


def _run(name: str, setting: Setting, data: DataSet) -> dict[str, float]:
    began = time.perf_counter()
    with closing(CONTENDERS[name].batches(setting, data)) as batches:

        def consume(seconds: float) -> tuple[int, float]:
            samples, start = 0, time.perf_counter()
            while time.perf_counter() < start + seconds:
                # Worker processes deliver in bursts of one batch each, so only whole bursts are timed.
                samples += sum(len(next(batches)[0]) for _ in range(max(1, setting.workers)))
            return samples, time.perf_counter() - start

        next(batches)
        first_batch = time.perf_counter() - began
        next(batches)
        peak = memory_mb()  # It takes a while, during which batches pile up, so it stays outside the timing.
        consume(_WARM_UP_SECONDS)
        cpu = cpu_seconds()
        samples, seconds = consume(setting.seconds)
        cpu = cpu_seconds() - cpu
        peak = max(peak, memory_mb())
    return {
        "samples/s": samples / seconds,
        "CPU ms/sample": 1000 * cpu / samples,
        "peak MB": peak,
        "first batch s": first_batch,
    }
