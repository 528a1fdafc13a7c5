"""Packed chats for Qwen3-VL, against a `DataLoader` with as many workers whose collator calls the processor.

The `DataLoader` has the files in memory, decodes clips with PyAV, and converts only the frames that it keeps.
Both sides are measured in real tokens, which packing and padding do not change.
"""

from __future__ import annotations

import io
import json
import random
import statistics
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow.parquet as pq
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from transformers.video_utils import VideoMetadata

from benchmarks.chat_data import write_chat_data
from benchmarks.processors import QWEN_TEMPLATE, qwen_tokenizer
from benchmarks.setting import Rows, Setting, cpu_seconds
from flamingo_data import Loader

ROW_TOKENS, ROWS = 8192, 2
#: The baseline's chats in a batch, which then has about as many tokens as ours.
_BATCH_SIZES = {"images": 24, "videos": 4}
_WARM_UP_SECONDS = 2


class _Chat(NamedTuple):
    #: "image" or "video".
    kind: str
    files: list[bytes]
    #: A question, its answer, and so on.
    texts: list[str]


class Speed(NamedTuple):
    tokens_per_second: float
    cpu_us_per_token: float


def measure(setting: Setting) -> Rows:
    folder, processor, rows = chat_data(setting), qwen3(setting.tokenizer), []
    for kind in setting.chats:
        theirs, ours, called = baseline(processor, folder, kind, setting.workers), [], []
        for seed in range(setting.rounds):
            with loader(processor, folder, kind, workers=setting.workers, seed=seed) as packed:
                ours.append(speed(packed, processor, setting.seconds))
            called.append(speed(theirs, processor, setting.seconds))
        ratios = [one.tokens_per_second / other.tokens_per_second for one, other in zip(ours, called)]
        row = {"chats": kind, "speed-up": statistics.median(ratios), "range": f"{min(ratios):.2f}-{max(ratios):.2f}"}
        for name, runs in ("flamingo_data", ours), ("DataLoader", called):
            row[f"{name} tokens/s"], row[f"{name} CPU us/token"] = map(statistics.median, zip(*runs))
        rows.append(row)
    return rows


def chat_data(setting: Setting) -> Path:
    """It is made of the last set of captions."""
    *_, captions = (data for data in setting.sets if data.kind == "image_text")
    return write_chat_data(captions, setting.scratch / "chats")


def qwen3(tokenizer_name: str) -> Any:
    """Qwen3-VL's geometry, with images of up to a megapixel, and clips at 2 fps in up to 6,144 tokens."""
    shared: dict[str, Any] = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 256**2, "longest_edge": 1024**2}, **shared)
    clip_pixels = {"shortest_edge": 64**2, "longest_edge": 6144 * 2 * 32**2}
    videos = transformers.Qwen3VLVideoProcessor(size=clip_pixels, fps=2, cap_pixels_per_frame=False, **shared)
    return transformers.Qwen3VLProcessor(images, qwen_tokenizer(tokenizer_name), videos, chat_template=QWEN_TEMPLATE)


def loader(processor: Any, folder: Path, kind: str, **changes: Any) -> Loader:
    """Ours, with default settings but for `changes`."""
    source = folder / kind / ("chats.jsonl" if kind == "videos" else "*.parquet")
    keys: dict[str, Any] = {"sources": str(source), "task": "conversation", "packing": {"max_tokens": ROW_TOKENS}}
    keys |= {"batch_size": ROWS, "batches_per_epoch": sys.maxsize}
    return Loader.from_config({**keys, **changes}, processor=processor)


def baseline(processor: Any, folder: Path, kind: str, workers: int) -> DataLoader[Any]:
    if kind == "videos":
        clips = {path.name: path.read_bytes() for path in (folder / kind).glob("*.mp4")}
        chats = []
        for record in map(json.loads, (folder / kind / "chats.jsonl").read_text(encoding="utf-8").splitlines()):
            texts = [turn["value"].removeprefix("<video>\n") for turn in record["conversations"]]
            chats.append(_Chat("video", [clips[record["video"]]], texts))
    else:
        distinct: dict[bytes, bytes] = {}
        chats = [
            _Chat(
                "image",
                [distinct.setdefault(image["bytes"], image["bytes"]) for image in row["images"]],
                [turn[role] for turn in row["texts"] for role in ("user", "assistant")],
            )
            for path in sorted((folder / kind).glob("*.parquet"))
            for row in pq.read_table(path).to_pylist()
        ]
    dataset: Any = random.Random(0).choices(chats, k=100_000)
    collate = partial(_collate, processor)
    return DataLoader(dataset, _BATCH_SIZES[kind], shuffle=True, num_workers=workers, collate_fn=collate)


def speed(batches: Iterable[Any], processor: Any, seconds: float) -> Speed:
    stream, pad_id = iter(batches), processor.tokenizer.pad_token_id

    def consume(seconds: float) -> tuple[int, float]:
        tokens, start = 0, time.perf_counter()
        while time.perf_counter() < start + seconds:  # Two workers deliver in bursts of two batches.
            tokens += sum(int((next(stream)["input_ids"] != pad_id).sum()) for _ in range(2))
        return tokens, time.perf_counter() - start

    next(stream)
    consume(_WARM_UP_SECONDS)
    cpu = cpu_seconds()
    tokens, seconds = consume(seconds)
    return Speed(tokens / seconds, 1e6 * (cpu_seconds() - cpu) / tokens)


def _collate(processor: Any, chats: list[_Chat]) -> Any:
    media: dict[str, Any]
    if chats[0].kind == "video":
        frames, metadata = zip(*(_frames(processor, file) for chat in chats for file in chat.files))
        media = {"videos": list(frames), "video_metadata": list(metadata), "do_sample_frames": False}
    else:
        media = {"images": [[Image.open(io.BytesIO(file)).convert("RGB") for file in chat.files] for chat in chats]}
    texts = processor.apply_chat_template([_messages(chat) for chat in chats])
    batch = processor(text=texts, **media, padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def _messages(chat: _Chat) -> list[dict[str, Any]]:
    contents = [[{"type": "text", "text": text}] for text in chat.texts]
    contents[0][:0] = [{"type": chat.kind}] * len(chat.files)
    return [{"role": ("user", "assistant")[turn % 2], "content": content} for turn, content in enumerate(contents)]


def _frames(processor: Any, file: bytes) -> tuple[Any, VideoMetadata]:
    with av.open(io.BytesIO(file), "r") as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        metadata = VideoMetadata(stream.frames, fps=float(stream.average_rate or 1))
        metadata.frames_indices = processor.video_processor.sample_frames(metadata).tolist()
        wanted = set(metadata.frames_indices or ())
        frames = [frame.to_ndarray(format="rgb24") for at, frame in enumerate(container.decode(stream)) if at in wanted]
    return np.stack(frames), metadata
