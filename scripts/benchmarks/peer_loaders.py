"""Other loaders, each with the best settings that we found for it."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import random
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import simplejpeg
import torch

from benchmarks.setting import SIDE, DataSet, Setting, load_tokenizer, processor
from flamingo_data.media.recipes import CLIP_MEAN, CLIP_STD, Recipe

_SHUFFLE = 500  # A smaller buffer than ours, which can only help them.
SCALE = 1 / (255 * torch.tensor(CLIP_STD))[:, None, None]
OFFSET = -(torch.tensor(CLIP_MEAN) / torch.tensor(CLIP_STD))[:, None, None]


def open_flamingo(setting: Setting, data: DataSet) -> Iterator[Any]:
    """The released loader. It reads twice as much while its buffer grows, so after one batch we start it full."""
    tokenizer = load_tokenizer(setting.tokenizer)
    if not hasattr(tokenizer, "additional_special_tokens"):  # transformers 5 has renamed them.
        markers = ["<|endofchunk|>", "<image>"]
        vars(tokenizer).update(additional_special_tokens=markers)
        vars(tokenizer).update(additional_special_tokens_ids=tokenizer.convert_tokens_to_ids(markers))
    logging.disable(logging.WARNING)  # It logs every filtered document.
    module: Any = importlib.reload(importlib.import_module("data"))
    get_data = functools.partial(module.get_data, setting.args(data), processor(), tokenizer, data.kind)
    yield from islice(get_data().dataloader, 1)
    module._SAMPLE_SHUFFLE_INITIAL = module._SAMPLE_SHUFFLE_SIZE
    yield from get_data().dataloader


def transform(jpeg: bytes) -> torch.Tensor:
    """libjpeg-turbo, then torch's vectorised uint8 resize. The result is (H, W, 3) bytes."""
    image = torch.from_numpy(simplejpeg.decode_jpeg(jpeg))
    size, (top, left, _, _) = Recipe().geometry(*image.shape[:2])
    image = torch.nn.functional.interpolate(image[None].permute(0, 3, 1, 2), size, mode="bicubic", antialias=True)
    image = image[0].permute(1, 2, 0)[top : top + SIDE, left : left + SIDE]
    return image.flip(1) if random.random() < 0.5 else image


def _tokenise(setting: Setting, captions: list[str]) -> Any:
    tokenizer = load_tokenizer(setting.tokenizer)
    texts = [f"<image>{caption.strip()}<|endofchunk|>{tokenizer.eos_token}" for caption in captions]
    encoded = tokenizer(texts, max_length=32, truncation=True, padding="longest", return_tensors="pt")
    return encoded["input_ids"], encoded["attention_mask"]


def _collate(setting: Setting, pairs: list[tuple[torch.Tensor, str]]) -> Any:
    images, captions = zip(*pairs)
    return torch.stack([image.permute(2, 0, 1) for image in images]), _tokenise(setting, list(captions))


def _normalised(batches: Any) -> Iterator[Any]:
    """Workers send bytes, because floats are slow to share. One float buffer is reused, because fresh ones are too."""
    out = torch.empty(0)
    for images, text in batches:
        yield out.resize_(images.shape).copy_(images).mul_(SCALE).add_(OFFSET), text


def tuned_webdataset(setting: Setting, data: DataSet) -> Iterator[Any]:
    import webdataset as wds

    load_tokenizer(setting.tokenizer)
    pipeline = wds.DataPipeline(
        wds.ResampledShards(data.shards),
        wds.tarfile_to_samples(),
        wds.shuffle(_SHUFFLE, initial=_SHUFFLE),
        wds.map(lambda sample: (transform(sample["jpg"]), sample["txt"].decode()), wds.ignore_and_continue),
        wds.batched(data.batch_size, collation_fn=functools.partial(_collate, setting)),
    )
    yield from _normalised(wds.WebLoader(pipeline, batch_size=None, num_workers=setting.workers))


def _linked(setting: Setting, data: DataSet, peer: str) -> tuple[Path, list[str]]:
    """A folder of links to the shards, for a peer that writes an index beside them."""
    folder = setting.scratch / peer / data.name
    return folder, data.repeated(1, folder).shards


def energon(setting: Setting, data: DataSet) -> Iterator[Any]:
    from megatron import energon
    from megatron.energon.cli.main import main

    folder, _ = _linked(setting, data, "energon")
    if not (folder / ".nv-meta" / "dataset.yaml").exists():
        words = ["prepare", str(folder), "--non-interactive", "--no-progress", "--split-ratio", "1,0,0"]
        main([*words, "--sample-type", "CrudeWebdataset"], standalone_mode=False)

    @energon.stateless  # type: ignore[untyped-decorator]
    def cook(sample: dict[str, Any]) -> Any:
        try:
            image, caption = transform(sample["jpg"]), sample["txt"].decode()
        except (KeyError, ValueError):
            raise energon.SkipSample from None
        return energon.CaptioningSample(**energon.basic_sample_keys(sample), image=image, caption=caption)

    class Encoder(energon.TaskEncoder):
        cookers, decoder = [energon.Cooker(cook)], None

        def batch(self, samples: list[Any]) -> Any:
            return {"batch": _collate(setting, [(sample.image, sample.caption) for sample in samples])}

    load_tokenizer(setting.tokenizer)
    dataset = energon.get_train_dataset(
        folder,
        batch_size=data.batch_size,
        shuffle_buffer_size=_SHUFFLE,
        max_samples_per_sequence=None,
        task_encoder=Encoder(),
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=setting.workers),
    )
    yield from _normalised(batch["batch"] for batch in energon.get_loader(dataset))


def dali(setting: Setting, data: DataSet) -> Iterator[Any]:
    from nvidia.dali import fn, pipeline_def, types

    _, shards = _linked(setting, data, "dali")
    indexes = [f"{shard}.idx" for shard in shards]
    sys.path.append(str(setting.peers / "dali"))
    for shard, index in zip(shards, indexes):
        if not os.path.exists(index):
            with importlib.import_module("wds2idx").IndexCreator(shard, index, verbose=False) as creator:
                creator.create_index()

    def graph() -> Any:
        options = {"random_shuffle": True, "initial_fill": _SHUFFLE, "missing_component_behavior": "skip"}
        jpeg, text = fn.readers.webdataset(paths=shards, index_paths=indexes, ext=["jpg", "txt"], **options)
        image = fn.decoders.image(jpeg, device="cpu", output_type=types.RGB)
        resize = {"resize_shorter": SIDE, "interp_type": types.INTERP_CUBIC, "antialias": True}
        image = fn.resize_crop_mirror(image, **resize, crop=(SIDE, SIDE), mirror=fn.random.coin_flip())
        levels = {"mean": [255 * value for value in CLIP_MEAN], "std": [255 * value for value in CLIP_STD]}
        return fn.crop_mirror_normalize(image, **levels), text

    pipeline = pipeline_def(graph)(batch_size=data.batch_size, num_threads=setting.workers, device_id=None)
    pipeline.build()
    while True:
        images, texts = pipeline.run()
        # The images stay in DALI's own buffers, which spares it the copy into a torch tensor.
        yield images, _tokenise(setting, [texts.at(index).tobytes().decode() for index in range(len(texts))])
