"""The clip task: random crops against centre crops, and against open_clip's own WebDataset loader."""

from __future__ import annotations

import statistics
import time
from collections.abc import Generator
from contextlib import closing
from types import SimpleNamespace
from typing import Any

from benchmarks.setting import SIDE, DataSet, Rows, Setting
from flamingo_data import Loader
from flamingo_data.media.transform import ImageTransform

_WARM_UP_SECONDS = 1


def measure(setting: Setting) -> Rows:
    return [_compare(setting, data) for data in setting.sets if data.kind == "image_text"]


def _compare(setting: Setting, data: DataSet) -> dict[str, Any]:
    import open_clip

    tokenizer = open_clip.get_tokenizer("ViT-B-32")
    random, centre = (open_clip.image_transform(SIDE, is_train=training) for training in (True, False))
    assert ImageTransform(random).recipe, "open_clip's training transform is not fused"
    runs = (_ours, random), (_ours, centre), (_theirs, random)
    rounds = [
        [_rate(batches(setting, data, transform, tokenizer), setting) for batches, transform in runs]
        for _ in range(setting.rounds)
    ]
    names = "random crops/s", "centre crops/s", "open_clip/s"
    return {
        "data": data.name,
        **{name: statistics.median(rates) for name, rates in zip(names, zip(*rounds))},
        "time, random over centre": statistics.median(centre / random for random, centre, _ in rounds),
        "speed-up": statistics.median(ours / theirs for ours, _, theirs in rounds),
    }


def _ours(setting: Setting, data: DataSet, transform: Any, tokenizer: Any) -> Generator[Any, None, None]:
    sizes: dict[str, Any] = {"batch_size": data.batch_size, "batches_per_epoch": 10**6, "workers": setting.workers}
    parts = {"tokenizer": tokenizer, "image_processor": transform}
    with Loader(task="clip", sources=data.shards, resampled=True, **parts, **sizes) as loader:
        yield from (batch["images"] for batch in loader)


def _theirs(setting: Setting, data: DataSet, transform: Any, tokenizer: Any) -> Generator[Any, None, None]:
    from open_clip.model_traits import CLIP_TRAITS
    from open_clip_train import data as module
    from open_clip_train.params import parse_args
    from webdataset.tariterators import tar_file_expander

    # webdataset 1.0 ends each shard with an empty entry, which open_clip stumbles over.
    module.tar_file_expander = lambda *streams, **options: filter(None, tar_file_expander(*streams, **options))
    # It reads twice as much while its shuffle buffer grows, so we start that full.
    module._SAMPLE_SHUFFLE_INITIAL = module._SAMPLE_SHUFFLE_SIZE
    sizes: dict[str, Any] = {
        "batch_size": data.batch_size,
        "workers": setting.workers,
        "train_num_samples": 10**9,
        "world_size": 1,
    }
    source = {"train_data": "::".join(data.shards), "dataset_resampled": True}
    args = SimpleNamespace(**{**vars(parse_args([])), **sizes, **source})
    dataset = module.get_wds_dataset(args, transform, is_train=True, tokenizer=tokenizer, model_traits=CLIP_TRAITS)
    for batch in dataset.dataloader:
        yield batch["image"] if isinstance(batch, dict) else batch[0]


def _rate(batches: Generator[Any, None, None], setting: Setting) -> float:
    with closing(batches):
        next(batches)
        for seconds in (_WARM_UP_SECONDS, setting.seconds):
            samples, start = 0, time.perf_counter()
            while time.perf_counter() < start + seconds:
                samples += sum(len(next(batches)) for _ in range(max(1, setting.workers)))
        return samples / (time.perf_counter() - start)
