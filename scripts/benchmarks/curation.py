"""What a list of 100 million keys, and a join of 10 million rows, cost a rank in speed and in memory of its own."""

from __future__ import annotations

import itertools
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.parquet import _in_a_process
from benchmarks.setting import DataSet, Rows, Setting, load_tokenizer, process_tree, processor
from flamingo_data.common.limits import MB
from flamingo_data.sources.indexes.folder import FOLDER_VARIABLE
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext

_EXCLUDED_KEYS, _JOINED_ROWS, _AT_A_TIME = 100_000_000, 10_000_000, 1_000_000
_KEY_LETTERS = 12
_WARM_UP_SECONDS = 0.5


def measure(setting: Setting) -> Rows:
    return [row for data in setting.sets if data.kind == "image_text" for row in _compare(setting, data)]


def _compare(setting: Setting, data: DataSet) -> Rows:
    """No sample is removed and no caption changes, so that all cases have the same other work."""
    folder = setting.scratch / f"curation-{data.name}"
    os.environ[FOLDER_VARIABLE] = str(folder / "indexes")
    if not (folder / "written").exists():
        _in_a_process(_write, data, folder)
    cases: dict[str, dict[str, Any]] = {
        "none": {},
        f"exclude, {_EXCLUDED_KEYS:,} keys": {"exclude": {"file": folder / "keys.txt", "may_match_nothing": True}},
        f"join, {_JOINED_ROWS:,} rows": {"join": folder / "rows.parquet", "members": {"txt": "join[recaption]"}},
    }
    processor(), load_tokenizer(setting.tokenizer)  # Once, for every fork.
    first_starts = {name: _in_a_process(_start_seconds, setting, data, keys) for name, keys in cases.items()}
    runs: dict[str, Rows] = {name: [] for name in cases}
    for _, (name, keys) in itertools.product(range(setting.rounds), cases.items()):
        runs[name].append(_in_a_process(_run, setting, data, keys))
    return [
        {
            "data": data.name,
            "curation": name,
            "of none": statistics.median(a["samples/s"] / b["samples/s"] for a, b in zip(results, runs["none"])),
            **{key: statistics.median(result[key] for result in results) for key in results[0]},
            "first start, s": first_starts[name],
        }
        for name, results in runs.items()
    ]


def _write(data: DataSet, folder: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)

    def lines(count: int) -> Any:
        letters = rng.integers(ord("a"), ord("z") + 1, (count, _KEY_LETTERS + 1), np.uint8)
        letters[:, -1] = ord("\n")
        return letters

    with open(folder / "keys.txt", "wb") as file:
        file.writelines(lines(_AT_A_TIME) for _ in range(_EXCLUDED_KEYS // _AT_A_TIME))

    records = (each for n in range(len(data.shards)) for each in TarSource(data.shards).read(n, 0, ReadContext()))
    captions = {each.key: each.read().get("txt", b"").decode(errors="replace") for each in records}
    real = pyarrow.table({"key": list(captions), "recaption": list(captions.values())})
    with pyarrow.parquet.ParquetWriter(folder / "rows.parquet", real.schema) as writer:
        writer.write_table(real)
        for done in range(len(real), _JOINED_ROWS, _AT_A_TIME):
            count = min(_AT_A_TIME, _JOINED_ROWS - done)
            keys = pyarrow.array(lines(count)[:, :-1].copy().view(f"S{_KEY_LETTERS}").ravel()).cast("string")
            texts = real["recaption"].take(rng.integers(len(real), size=count))
            writer.write_table(pyarrow.table({"key": keys, "recaption": texts}))
    (folder / "written").touch()


def _loader(setting: Setting, data: DataSet, keys: dict[str, Any]) -> Any:
    from flamingo_data import Loader

    sizes: Any = {"batch_size": data.batch_size, "batches_per_epoch": 10**6, "workers": setting.workers}
    parts = {"tokenizer": load_tokenizer(setting.tokenizer), "image_processor": processor()}
    return Loader(task="caption", sources=[{"shards": data.shards, **keys}], **parts, **sizes)


def _start_seconds(setting: Setting, data: DataSet, keys: dict[str, Any]) -> float:
    """It includes making the index, unless the scratch folder has it."""
    start = time.perf_counter()
    with _loader(setting, data, keys):
        return time.perf_counter() - start


def _run(setting: Setting, data: DataSet, keys: dict[str, Any]) -> dict[str, float]:
    with _loader(setting, data, keys) as loader:
        batches = iter(loader)
        next(batches)
        for seconds in (_WARM_UP_SECONDS, setting.seconds):
            samples, start = 0, time.perf_counter()
            while time.perf_counter() < start + seconds:
                samples += len(next(batches)["images"])
        rate = samples / (time.perf_counter() - start)
        # Pages of mapped files are the machine's, and all ranks share them.
        own = sum(each.rss - each.shared for each in (process.memory_info() for process in process_tree()))
        return {"samples/s": rate, "own MB": own / MB}
