"""The fastest other loaders: SPDL and TurboLoader, which both run on threads of the trainer's process."""

from __future__ import annotations

import io
import itertools
import os
import random
import tarfile
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from benchmarks.peer_loaders import OFFSET, SCALE, transform
from benchmarks.setting import SIDE, DataSet, Setting, load_tokenizer

_QUEUED_BATCHES = 3

_Member = tuple[int, int, int]  # A file descriptor, a size and an offset, as `pread` takes them.


@cache
def _index(shards: tuple[str, ...]) -> list[tuple[_Member, _Member]]:
    """Where each image and its caption lie. Both loaders get this for free."""
    pairs = []
    for shard in shards:
        file = os.open(shard, os.O_RDONLY)
        with tarfile.open(shard) as tar:
            members = {member.name: (file, member.size, member.offset_data) for member in tar}
        captions = {name: f"{name[:-3]}txt" for name in members if name.endswith(".jpg")}
        pairs += [(members[image], members[caption]) for image, caption in captions.items() if caption in members]
    return pairs


def spdl(setting: Setting, data: DataSet) -> Iterator[Any]:
    """One function for each batch, which was faster than a stage for each step."""
    from spdl.pipeline import PipelineBuilder
    from tokenizers import Tokenizer

    pairs, wrapper = _index(tuple(data.shards)), load_tokenizer(setting.tokenizer)
    tokenizer = Tokenizer.from_str(wrapper.backend_tokenizer.to_str())
    tokenizer.enable_truncation(32)
    tokenizer.enable_padding(pad_id=wrapper.pad_token_id)
    in_flight = setting.workers + _QUEUED_BATCHES + 4
    buffers = itertools.cycle([torch.empty(data.batch_size, 3, SIDE, SIDE) for _ in range(in_flight)])

    def make_batch(job: tuple[torch.Tensor, list[tuple[_Member, _Member]]]) -> Any:
        (out, chosen), texts = job, list[str]()
        for image, caption in chosen:
            try:
                pixels, text = transform(os.pread(*image)), os.pread(*caption).decode().strip()
            except ValueError:
                continue
            out[len(texts)].copy_(pixels.permute(2, 0, 1)).mul_(SCALE).add_(OFFSET)
            texts.append(f"<image>{text}<|endofchunk|>{wrapper.eos_token}")
        rows = tokenizer.encode_batch_fast(texts)
        return out[: len(texts)], torch.from_numpy(np.array([(row.ids, row.attention_mask) for row in rows]))

    builder = PipelineBuilder().add_source((out, random.choices(pairs, k=data.batch_size)) for out in buffers)
    builder = builder.pipe(make_batch, concurrency=setting.workers).add_sink(_QUEUED_BATCHES)
    pipeline = builder.build(num_threads=setting.workers)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


def turboloader(setting: Setting, data: DataSet) -> Iterator[Any]:
    """It does less: a cheaper filter, no crop, no flip and no text. It reads one tar, so the images are joined."""
    import turboloader

    path = setting.scratch / "turboloader" / f"{data.name}.tar"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, (image, _) in enumerate(_index(tuple(data.shards))):
                member = tarfile.TarInfo(f"{number:09d}.jpg")
                member.size = image[1]
                tar.addfile(member, io.BytesIO(os.pread(*image)))
    options = {"image_size": SIDE, "transform": turboloader.ImageNetNormalize(), "output_format": "pytorch"}
    loader = turboloader.DataLoader(
        str(path), data.batch_size, setting.workers, shuffle=True, antialias=True, drop_last=True, **options
    )
    try:
        for epoch in itertools.count():
            loader.set_epoch(epoch)
            yield from loader
    finally:
        loader.close()
