"""Our reader of Parquet's pages against pyarrow's, on one large row group of images. Nothing is decoded."""

from __future__ import annotations

import itertools
import multiprocessing
import random
import resource
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable

from benchmarks.setting import Rows, Setting
from flamingo_data.common.limits import MB
from flamingo_data.sources.rows.parquet import ParquetSource
from flamingo_data.sources.rows.parquet.reader import ParquetReader
from flamingo_data.stores.streams import ReadContext

_IMAGE_BYTES, _ROWS = 32 * 1024, 16_384
_BATCH_ROWS = 16
# As many as a rank reads at once.
_RANGES = 64
_SHARE = _ROWS // _RANGES
_CASES = {
    "the whole group": [range(_ROWS)],
    f"the starts of {_RANGES} groups, in turn": [range(_SHARE)] * _RANGES,
    f"{_RANGES} ranges of the group, in turn": [range(start, start + _SHARE) for start in range(0, _ROWS, _SHARE)],
}

_Reader = Callable[[str, list[range]], list[Iterator[bytes]]]


def measure(setting: Setting) -> Rows:
    path = setting.scratch / "pages.parquet"
    _in_a_process(_write, path)
    rows = []
    for case, ranges in _CASES.items():
        runs: dict[_Reader, Rows] = {_ours: [], _pyarrow: []}
        for _, reader in itertools.product(range(setting.rounds), runs):
            runs[reader].append(_in_a_process(_run, reader, str(path), ranges))
        speed = statistics.median(b["seconds"] / a["seconds"] for a, b in zip(*runs.values()))
        ours, theirs = (statistics.median(run["MB"] for run in each) for each in runs.values())
        rows.append({"reading": case, "speed over pyarrow": speed, "our peak MB": ours, "pyarrow's peak MB": theirs})
    return rows


def _in_a_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def _write(path: Path) -> None:
    """With pyarrow's defaults. Random bytes pack as badly as JPEGs do."""
    import pyarrow.parquet

    chance = random.Random(0)
    images = [b"\xff\xd8" + chance.randbytes(_IMAGE_BYTES - 2) for _ in range(_ROWS)]
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "text": [f"photo {n}" for n in range(_ROWS)]}), path)


def _ours(path: str, ranges: list[range]) -> list[Iterator[bytes]]:
    source = ParquetSource([path] * len(ranges))
    are_apart = len(set(ranges)) < len(ranges)  # Then each has a shard of its own, and none learns from another.
    scans = (source.scan(n * are_apart, rows.start, rows.stop, ReadContext()) for n, rows in enumerate(ranges))
    return [(record.members["jpg"] for record in scan) for scan in scans]


def _pyarrow(path: str, ranges: list[range]) -> list[Iterator[bytes]]:
    """With small buffers and batches. It has to read up to a range, but makes no Python objects on the way."""

    def images(rows: range) -> Iterator[bytes]:
        batches = ParquetReader(path).batches(_BATCH_ROWS, ["image", "text"])
        for batch in itertools.islice(batches, rows.start // _BATCH_ROWS, rows.stop // _BATCH_ROWS):
            yield from (row["image"] for row in batch.to_pylist())

    return list(map(images, ranges))


def _run(reader: _Reader, path: str, ranges: list[range]) -> dict[str, float]:
    import pyarrow.parquet  # noqa: F401  # Its own memory counts for neither.

    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    total = sum(len(image) for turn in zip(*reader(path, ranges)) for image in turn)
    assert total == _ROWS * _IMAGE_BYTES
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"seconds": time.process_time() - start, "MB": peak_kb * 1024 / MB}
