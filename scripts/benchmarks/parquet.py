"""The same captioned images in tars and in Parquet, and `datasets` streaming the same Parquet files."""

from __future__ import annotations

import io
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from benchmarks.setting import DataSet, Rows, Setting, load_tokenizer, memory_mb, processor
from flamingo_data.common.limits import MB
from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext

_WARM_UP_SECONDS = 1
_LARGE_GROUP_BYTES = 1024 * MB
# With so many names for a file, no two ranges that are open at once share a row group.
_LARGE_FILES = 256


def measure(setting: Setting) -> Rows:
    return [row for data in setting.sets if data.kind == "image_text" for row in _compare(setting, data)]


def _compare(setting: Setting, data: DataSet) -> Rows:
    folder = setting.scratch / f"parquet-{data.name}"
    if not (folder / "written").exists():
        _in_a_process(_write, data, folder)
    hub, small, large = (sorted(map(str, folder.glob(f"{name}-*.parquet"))) for name in ("hub", "small", "large"))
    cases = {
        "tars": (_ours, data.shards),
        "Parquet, as datasets writes it": (_ours, hub),
        "Parquet, Snappy, 100 rows a group": (_ours, small),
        "Parquet, Snappy, one 1 GB group": (_ours, large[:1]),
        f"Parquet, Snappy, {len(large)} groups of 1 GB": (_ours, large),
        "datasets streaming": (_theirs, hub),
    }
    processor(), load_tokenizer(setting.tokenizer)  # Once, for every fork.
    runs: dict[str, Rows] = {name: [] for name in cases}
    for _, (name, (batches, shards)) in itertools.product(range(setting.rounds), cases.items()):
        runs[name].append(_in_a_process(_run, batches, setting, shards, data.batch_size))

    def ratio(name: str, other: str) -> float:
        return float(statistics.median(a["samples/s"] / b["samples/s"] for a, b in zip(runs[name], runs[other])))

    return [
        {
            "data": data.name,
            "shards": name,
            "of tars": ratio(name, "tars"),
            "of datasets": ratio(name, "datasets streaming"),
        }
        | {key: statistics.median(result[key] for result in results) for key in results[0]}
        for name, results in runs.items()
    ]


def _in_a_process(function: Any, *arguments: Any) -> Any:
    """So that no run finds memory that an earlier one has left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def _write(data: DataSet, folder: Path) -> None:
    import datasets
    import pyarrow
    import pyarrow.parquet

    datasets.disable_progress_bars()
    folder.mkdir(parents=True, exist_ok=True)
    features, everything = datasets.Features(image=datasets.Image(), text=datasets.Value("string")), []
    for shard in range(len(data.shards)):
        rows = [
            {"image": {"bytes": members[suffix], "path": None}, "text": members["txt"].decode(errors="replace")}
            for members in (record.read() for record in TarSource(data.shards).read(shard, 0, ReadContext()))
            if "txt" in members and (suffix := next((each for each in IMAGE_SUFFIXES if each in members), None))
        ]
        table = pyarrow.Table.from_pylist(rows, features.arrow_schema)
        datasets.Dataset(table).to_parquet(folder / f"hub-{shard:05d}.parquet")
        pyarrow.parquet.write_table(table, folder / f"small-{shard:05d}.parquet", row_group_size=100)
        everything.append(table)
    table = pyarrow.concat_tables(everything)
    table = pyarrow.concat_tables([table] * -(-_LARGE_GROUP_BYTES // table.nbytes))
    table = table.slice(0, len(table) * _LARGE_GROUP_BYTES // table.nbytes)
    pyarrow.parquet.write_table(table, first := folder / "large-00000.parquet", row_group_size=len(table))
    for number in range(1, _LARGE_FILES):
        (folder / f"large-{number:05d}.parquet").unlink(missing_ok=True)
        (folder / f"large-{number:05d}.parquet").symlink_to(first)
    (folder / "written").touch()


def _ours(setting: Setting, shards: list[str], batch_size: int) -> Generator[Any, None, None]:
    from flamingo_data import Loader

    sizes: dict[str, Any] = {"batch_size": batch_size, "batches_per_epoch": 10**6, "workers": setting.workers}
    parts = {"tokenizer": load_tokenizer(setting.tokenizer), "image_processor": processor()}
    with Loader(task="caption", sources=shards, **parts, **sizes) as loader:
        yield from (batch["images"] for batch in loader)


def _theirs(setting: Setting, shards: list[str], batch_size: int) -> Generator[Any, None, None]:
    """The same work: the image processor for each image, and the tokenizer for each batch."""
    import torch
    from datasets.packaged_modules.parquet.parquet import Parquet
    from PIL import Image

    tokenizer, transform = load_tokenizer(setting.tokenizer), processor()

    def collate(rows: list[dict[str, Any]]) -> Any:
        images, texts = [], []
        for row in rows:
            try:  # With its own decoding, one corrupt image would end the run.
                images.append(transform(Image.open(io.BytesIO(row["image"]["bytes"]))))
            except OSError:
                continue
            texts.append(f"<image>{row['text']}<|endofchunk|>{tokenizer.eos_token}")
        return torch.stack(images), tokenizer(texts, max_length=32, padding=True, truncation=True, return_tensors="pt")

    # By its class, since `load_dataset` reports each use over the network.
    builder = Parquet(data_files=shards, cache_dir=str(setting.scratch))
    rows = builder.as_streaming_dataset("train").decode(False).shuffle(seed=0).repeat(None)
    for images, _ in torch.utils.data.DataLoader(rows, batch_size, num_workers=setting.workers, collate_fn=collate):
        yield images


def _run(make: Any, setting: Setting, shards: list[str], batch_size: int) -> dict[str, float]:
    before = _tree_mb()
    with closing(make(setting, shards, batch_size)) as batches:
        next(batches)
        peak = _tree_mb()
        for seconds in (_WARM_UP_SECONDS, setting.seconds):
            samples, start = 0, time.perf_counter()
            while time.perf_counter() < start + seconds:
                samples += sum(len(next(batches)) for _ in range(max(1, setting.workers)))
        rate = samples / (time.perf_counter() - start)
        return {"samples/s": rate, "MB added": max(peak, _tree_mb()) - before}


def _tree_mb() -> float:
    """With the parent, whose pages a fork shares."""
    return memory_mb() + float(psutil.Process(os.getppid()).memory_full_info().pss) / MB
