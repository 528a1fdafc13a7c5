"""Images in archives beside loose ones, what a remote one costs, and the index of `--members` members.

The first two need `--laion`. A JSON list of a tenth as many chats is indexed too.
"""

from __future__ import annotations

import io
import itertools
import json
import os
import random
import resource
import shutil
import statistics
import tarfile
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable

from benchmarks import archive_data
from benchmarks.archive_data import MEMBERS_OF_AN_ARCHIVE, content_of, path_of
from benchmarks.parquet import _in_a_process
from benchmarks.setting import DataSet, Rows, Setting, load_tokenizer, process_tree, processor
from benchmarks.stores import _server, s3_server
from flamingo_data import Loader, Sample, Task
from flamingo_data.common.limits import MB, Limits
from flamingo_data.sources.archives.finding import expand_archives
from flamingo_data.sources.archives.indexing import open_archives
from flamingo_data.sources.blocks import read_block
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.indexes.folder import FOLDER_VARIABLE
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext

_ROOTS = {"loose": "loose", "tars": "{0..3}.tar", "zips, stored": "{0..3}.0.zip", "zips, deflated": "{0..3}.zip"}
_WARM_UP_SECONDS = 0.5
_REMOTE_IMAGES, _LOOKUPS = 200, 50_000
# Between the headers of so large members, the index needs a read for each. They get a fiftieth of the count.
_IMAGE_BYTES, _LARGE_SHARE = 30_000, 50


class _Members(Task):
    samples_per_job = 256

    def prepare(self, sample: Sample) -> bool:
        return sample["jpg"].startswith(content_of(int(sample.key)))

    def collate(self, examples: list[Any]) -> Any:
        return all(examples)


def measure(setting: Setting) -> Rows:
    root = setting.scratch / "archives"
    os.environ[FOLDER_VARIABLE] = str(root / "indexes")
    shutil.rmtree(root / "indexes", ignore_errors=True)
    rows = [
        row for data in setting.sets if data.kind == "image_text" for row in _compare(setting, data, root / data.name)
    ]
    folder = root / str(setting.members)
    for kind in setting.indexed:
        rows += (
            [_index_list(setting.members // 10, folder / kind)]
            if kind == "list"
            else _indexes(kind, setting.members, folder)
        )
    return rows


def _compare(setting: Setting, data: DataSet, folder: Path) -> Rows:
    with _unless_written(folder) as is_new:
        if is_new:
            _write_images(data, folder)
    paths = [json.loads(line)["image"] for line in (folder / "rows.jsonl").read_bytes().splitlines()]
    processor(), load_tokenizer(setting.tokenizer)  # Once, for every fork.
    runs: dict[str, Rows] = {name: [] for name in _ROOTS}
    for _, (name, root) in itertools.product(range(setting.rounds), _ROOTS.items()):
        runs[name].append(_in_a_process(_speed, setting, data, folder, root))

    def of_loose(name: str, key: str) -> float:
        return statistics.median(own[key] / loose[key] for own, loose in zip(runs[name], runs["loose"]))

    with _server("http", folder) as web, s3_server(folder.parent) as keys:
        stores = {"HTTP": (web, None), "S3": (f"s3://{folder.name}", keys)}
        return [
            {
                "data": f"{data.name}, {name}",
                "samples/s": statistics.median(run["samples/s"] for run in runs[name]),
                "of loose": of_loose(name, "samples/s"),
                "by CPU time": of_loose(name, "samples/CPU s"),
                **{
                    f"requests / image, {store}": _requests(f"{url}/{root}", options, paths[:_REMOTE_IMAGES])
                    for store, (url, options) in stores.items()
                    if name != "loose"
                },
            }
            for name, root in _ROOTS.items()
        ]


def _write_images(data: DataSet, folder: Path) -> None:
    records = (each for n in range(len(data.shards)) for each in TarSource(data.shards).read(n, 0, ReadContext()))
    samples = [members for record in records if {"jpg", "txt"} <= set(members := record.read())]
    files = {path_of(number): sample["jpg"] for number, sample in enumerate(samples)}
    rows = ({"image": path, "caption": sample["txt"].decode(errors="replace")} for path, sample in zip(files, samples))
    _write_rows(folder / "rows.jsonl", rows)
    for path, content in files.items():
        (folder / "loose" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "loose" / path).write_bytes(content)
    for part in range(4):
        stored = zipfile.ZipFile(folder / f"{part}.0.zip", "w")
        deflated = zipfile.ZipFile(folder / f"{part}.zip", "w", zipfile.ZIP_DEFLATED)
        with tarfile.open(folder / f"{part}.tar", "w") as tar, stored, deflated:
            for path, content in list(files.items())[part::4]:
                member = tarfile.TarInfo(f"images/{path}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
                stored.writestr(member.name, content)
                deflated.writestr(member.name, content)


def _speed(setting: Setting, data: DataSet, folder: Path, root: str) -> dict[str, float]:
    source = {"shards": str(folder / "rows.jsonl"), "media_root": str(folder / root)}
    sizes: Any = {"batch_size": data.batch_size, "batches_per_epoch": 10**6, "workers": setting.workers}
    parts = {"tokenizer": load_tokenizer(setting.tokenizer), "image_processor": processor()}
    with Loader(task="caption", sources=[source], **parts, **sizes) as loader:
        next(batches := iter(loader))
        for seconds in (_WARM_UP_SECONDS, setting.seconds):
            samples, start, cpu = 0, time.perf_counter(), _cpu_seconds()
            while time.perf_counter() < start + seconds:
                samples += len(next(batches)["images"])
        return {"samples/s": samples / (time.perf_counter() - start), "samples/CPU s": samples / (_cpu_seconds() - cpu)}


def _requests(pattern: str, options: dict[str, str] | None, paths: list[str]) -> float:
    archives, reading = open_archives(expand_archives(pattern, Limits(), options), Limits(), options), ReadContext()
    for path in paths:
        archives.fetch(path, reading, options)
    return reading.requests / len(paths)


def _indexes(kind: str, members: int, folder: Path) -> Rows:
    """The first row is there for its memory, which the others should not exceed."""
    write = archive_data.write_tar if kind == "tars" else archive_data.write_zip
    rows = [
        _index(f"{count:,} members in {kind}", count, write, folder / f"{kind}{count}") for count in (1000, members)
    ]
    if kind == "tars":
        count, write_large = members // _LARGE_SHARE, partial(archive_data.write_tar, member_bytes=_IMAGE_BYTES)
        rows.append(_index(f"{count:,} members of 30 kB in tars", count, write_large, folder / "large"))
    return rows


def _index(name: str, count: int, write: Callable[[Path, range], None], folder: Path) -> dict[str, Any]:
    with _unless_written(folder) as is_new:
        if is_new:
            for first in range(0, count, MEMBERS_OF_AN_ARCHIVE):
                write(folder / str(first), range(count)[first : first + MEMBERS_OF_AN_ARCHIVE])
            numbers = random.Random(0).choices(range(count), k=_LOOKUPS)
            _write_rows(folder / "rows.jsonl", ({"id": number, "image": path_of(number)} for number in numbers))
    return {"data": name, **_in_a_process(_timed, _index_archives, folder / "*"), **_in_a_process(_rank_memory, folder)}


def _index_list(chats: int, folder: Path) -> dict[str, Any]:
    path = folder / "chats.json"
    with _unless_written(folder) as is_new:
        if is_new:
            archive_data.write_chat_list(path, chats)
    return {"data": f"JSON list of {path.stat().st_size / 1e9:.2f} GB", **_in_a_process(_timed, _enter, path)}


def _timed(start: Callable[[Path], None], path: Path) -> dict[str, float]:
    """The first start on a machine makes the index, and a later one finds it."""
    figures: dict[str, float] = {}
    for name in ("first start", "later start"):
        began, cpu = time.perf_counter(), _cpu_seconds()
        start(path)
        figures |= {f"{name}, s": time.perf_counter() - began, f"{name}, CPU s": _cpu_seconds() - cpu}
    return figures


def _index_archives(pattern: Path) -> None:
    open_archives(expand_archives(str(pattern), Limits(), None), Limits(), None)


def _enter(chats: Path) -> None:
    next(read_block(open_shards(chats, Limits()), 0, 1, 2, ReadContext()))


def _rank_memory(folder: Path) -> dict[str, float]:
    """After reading members all over the index. Pages of mapped files are the machine's, and all ranks share them."""
    source = {"shards": str(folder / "rows.jsonl"), "media_root": str(folder / "*")}
    with Loader(task=_Members(), sources=[source], batch_size=1000, batches_per_epoch=10**6, workers=2) as loader:
        batches = iter(loader)  # It is kept, and with it the loader's processes.
        if not all(itertools.islice(batches, _LOOKUPS // 1000)):
            raise RuntimeError("A row got another member than its own.")
        own = sum(each.rss - each.shared for each in (process.memory_info() for process in process_tree()))
        return {"a rank's own MB": own / MB}


def _cpu_seconds() -> float:
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    running = (process.cpu_times() for process in process_tree())
    return ended.ru_utime + ended.ru_stime + sum(times.user + times.system for times in running)


def _write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


@contextmanager
def _unless_written(folder: Path) -> Iterator[bool]:
    folder.mkdir(parents=True, exist_ok=True)
    yield not (folder / "written").exists()
    (folder / "written").touch()
