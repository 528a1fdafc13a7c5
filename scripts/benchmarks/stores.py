"""The same shards from a disk, from rclone's HTTP and S3 servers on loopback, and from a warm cache.

Each is read in blocks, the default, and in turn with that in whole shards, the order of state format 1.
"""

from __future__ import annotations

import socket
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from operator import truediv
from pathlib import Path
from typing import Any

from benchmarks.setting import DataSet, Rows, Setting, load_tokenizer, processor
from flamingo_data import Loader

_LOOPBACK, _KEY, _SECRET = "127.0.0.1", "madeupkey", "madeupsecret"
_WARM_UP_SECONDS = 1


def measure(setting: Setting) -> Rows:
    return [row for data in setting.sets if data.kind != "mmc4" for row in _compare(setting, data)]


def _compare(setting: Setting, data: DataSet) -> Rows:
    root = setting.scratch / "stores" / data.name
    shards = data.repeated(1, root / "bucket").shards
    names = [f"bucket/{Path(shard).name}" for shard in shards]
    with _server("http", root) as web, s3_server(root) as keys:
        s3 = {"shards": [f"s3://{name}" for name in names], "storage_options": keys}
        cache = {"dir": setting.scratch / "cache", "max_bytes": 2 * sum(Path(each).stat().st_size for each in shards)}
        sources: dict[str, dict[str, Any]] = {
            "disk": {"shards": shards},
            "HTTP": {"shards": [f"{web}/{name}" for name in names]},
            "S3": s3,
            "S3, warm cache": {**s3, "cache": cache},
        }
        with _loader(setting, data, sources["S3, warm cache"], evaluate=True) as loader:
            list(map(len, loader))
        rates: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for _, name, shuffle in product(range(setting.rounds), sources, ("blocks", "shards")):
            rates[name, shuffle].append(_rate(setting, data, sources[name], shuffle))

    def ratio(name: str, *other: str) -> float:
        return statistics.median(map(truediv, rates[name, "blocks"], rates[other]))

    return [
        {
            "data": data.name,
            "store": name,
            "samples/s": statistics.median(rates[name, "blocks"]),
            "of disk": ratio(name, "disk", "blocks"),
            "of whole shards": ratio(name, name, "shards"),
        }
        for name in sources
    ]


def _loader(setting: Setting, data: DataSet, source: dict[str, Any], **options: Any) -> Loader:
    parts = {"tokenizer": load_tokenizer(setting.tokenizer), "image_processor": processor()}
    return Loader(
        sources=[source], task="caption", batch_size=data.batch_size, workers=setting.workers, **parts, **options
    )


@contextmanager
def s3_server(root: Path) -> Iterator[dict[str, str]]:
    """Each folder of `root` is a bucket. Gives the client's options."""
    with _server("s3", root, "--auth-key", f"{_KEY},{_SECRET}") as endpoint:
        yield {"endpoint_url": endpoint, "key": _KEY, "secret": _SECRET}


def _rate(setting: Setting, data: DataSet, source: dict[str, Any], shuffle: str) -> float:
    with _loader(setting, data, source, batches_per_epoch=10**6, shuffle=shuffle) as loader:
        batches = iter(loader)
        next(batches)
        for length in (_WARM_UP_SECONDS, setting.seconds):
            count, start = 0, time.perf_counter()
            while (seconds := time.perf_counter() - start) < length:
                next(batches)
                count += data.batch_size
    return count / seconds


@contextmanager
def _server(kind: str, root: Path, *options: str) -> Iterator[str]:
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = ["rclone", "serve", kind, str(root), "--addr", f"{_LOOPBACK}:{port}", "--copy-links", "--config", ""]
    with subprocess.Popen([*command, *options], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionRefusedError), socket.create_connection((_LOOPBACK, port)):
                    break
                time.sleep(0.02)
            yield f"http://{_LOOPBACK}:{port}"
        finally:
            process.kill()
