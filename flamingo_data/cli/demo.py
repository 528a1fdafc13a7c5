"""Write small LAION and MMC4 shards, and stream both through get_data.

Example:
  flamingo-data demo
  flamingo-data demo --output demo    # keeps demo/laion, demo/mmc4, demo/tokenizer and demo/vlm

Nothing is downloaded, and no existing file is replaced.
"""

from __future__ import annotations

import argparse
import multiprocessing
import shlex
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Callable

from flamingo_data.cli._console import counted, progress_bar, show_result

_DATASETS = {"laion": "image_text", "mmc4": "mmc4"}
_EPOCH = {"batch_size_laion": 32, "train_num_samples_laion": 1024, "batch_size_mmc4": 12, "train_num_samples_mmc4": 384}
_WORKERS = 2
_LINE_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FOLDER", help="keep the shards and the tokenizer in this folder")
    methods = multiprocessing.get_all_start_methods()
    parser.add_argument("--start-method", choices=methods, help="how worker processes start (default: as Python's do)")


def run(args: argparse.Namespace) -> int:
    from flamingo_data.media.pixels import pixel_path
    from flamingo_data.tools.demo import write_demo_data

    place = nullcontext(args.output) if args.output else tempfile.TemporaryDirectory(prefix="flamingo-demo-")
    with place as folder, progress_bar("Demo", 2 + len(_DATASETS), "steps") as advance:
        paths = write_demo_data(folder)
        advance(1)
        streams = _stream_both(paths.laion, paths.mmc4, paths.tokenizer, args.start_method, advance)
    result = {"paths": paths._asdict() if args.output else None, "pixel_path": pixel_path(), **streams}
    show_result(args, result, "\n".join(_lines(result)))
    return 0


def _stream_both(
    laion: str, mmc4: str, tokenizer_folder: str, start_method: str | None, advance: Callable[[int], object]
) -> dict[str, Any]:
    from transformers import PreTrainedTokenizerFast

    from flamingo_data.integrations.openflamingo.datasets import get_data
    from flamingo_data.media.recipes import Recipe
    from flamingo_data.tools.loaders import without_warnings

    tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_folder)
    args = argparse.Namespace(laion_shards=laion, mmc4_shards=mmc4, mmc4_textsim_threshold=0.24, **_EPOCH)
    args.workers, args.rank, args.world_size, args.data_start_method = _WORKERS, 0, 1, start_method
    advance(1)
    streams = {}
    for name, dataset_type in _DATASETS.items():
        # The broken samples are there on purpose, and the result lists them.
        with without_warnings(), get_data(args, Recipe(), tokenizer, dataset_type).dataloader as loader:
            streams[name] = _stream(loader, tokenizer)
        advance(1)
    return streams


def _stream(loader: Any, tokenizer: Any) -> dict[str, Any]:
    import torch

    batches = iter(loader)
    images, text = next(batches)
    began = time.perf_counter()
    later_samples = sum(len(batch[0]) for batch in batches)
    seconds = time.perf_counter() - began
    ids, mask = map(torch.cat, zip(*text)) if isinstance(text, list) else text  # MMC4's text comes row by row.
    stats, longest = loader.stats(), mask.sum(1).argmax()
    return {
        "images": list(images.shape),
        "input_ids": list(ids.shape),
        "sample": tokenizer.decode(ids[longest][mask[longest].bool()]),
        "batches": stats["batches"],
        "samples": stats["delivered"],
        "samples_per_second": round(later_samples / seconds),
        "skipped": dict(sorted(stats["skipped"].items())),
    }


def _lines(result: dict[str, Any]) -> Iterator[str]:
    for name, dataset_type in _DATASETS.items():
        stream = result[name]
        facts = {
            "batch": f"images {tuple(stream['images'])}, token ids {tuple(stream['input_ids'])}",
            "sample": stream["sample"],
            "speed": f"{stream['samples_per_second']:,} samples/s over {counted(stream['samples'], 'sample')}, "
            f"with {counted(_WORKERS, 'worker')}",
            "skipped": ", ".join(f"{count} {reason}" for reason, count in stream["skipped"].items()),
        }
        yield f'{name.upper()}: get_data(args, image_processor, tokenizer, "{dataset_type}")'
        for label, fact in facts.items():
            yield textwrap.fill(fact, _LINE_WIDTH, initial_indent=f"  {label:9}", subsequent_indent=" " * 11)
        yield ""
    yield f"Images were decoded and resized by {result['pixel_path']}."
    yield "Some samples are spoilt on purpose. Each was skipped and counted whenever its shard came round."
    if paths := result["paths"]:
        yield f"The data is in {paths['laion']}, {paths['mmc4']}, {paths['tokenizer']} and {paths['vlm']}."
        yield f"Next: flamingo-data validate {shlex.quote(paths['laion'])}"
    else:
        yield "To keep the data: flamingo-data demo --output demo"
