"""Chats about videos, and what a batch shows of them."""

import copy
import json
import re
from functools import cache

import numpy as np
import torch

from flamingo_data import Loader
from tests.support.clips import number_of
from tests.support.vlms import VIDEO, make_processor, message

ANSWER = "Bands go by."


@cache
def video_processor_of(name):
    """With room for frames that are large enough to read their numbers, and SmolVLM2's way to choose them."""
    processor = make_processor(name)
    videos = processor.video_processor
    if name == "smolvlm":
        videos.fps, videos.num_frames = 1, 6
    elif name.startswith("qwen"):
        videos.size = type(videos.size)(shortest_edge=16 * 16, longest_edge=48 * 80 * (200 if name == "qwen3" else 1))
    return processor


def with_settings(processor, **settings):
    processor = copy.copy(processor)
    processor.video_processor = copy.copy(processor.video_processor)
    vars(processor.video_processor).update(settings)
    return processor


def chat(*parts, answer=ANSWER, **fields):
    return {"messages": [message("user", *(parts or [VIDEO]), "What happens?"), message("assistant", answer)], **fields}


def loader_of(folder, records, processor, task=None, source=None, **keys):
    """Records in JSON lines, beside the files that they name."""
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return Loader(
        sources=[{"shards": str(folder / "chats.jsonl"), **(source or {})}],
        task={"type": "conversation", **(task or {})},
        processor=video_processor_of(processor) if isinstance(processor, str) else processor,
        **{"batch_size": 1, "evaluate": True, "workers": 0, **keys},
    )


def frames_in(batch):
    """For each of a tiny Qwen model's clips, its (T, H, W, 3) frames, from about 0 to 255."""
    grids, clips = batch["video_grid_thw"], []
    for values, (steps, rows, columns) in zip(
        batch["pixel_values_videos"].split(grids.prod(1).tolist()), grids.tolist()
    ):
        squares = values.view(steps, rows // 2, columns // 2, 2, 2, 3, 2, 8, 8).permute(0, 6, 1, 3, 7, 2, 4, 8, 5)
        clips.append(torch.clamp(squares.reshape(2 * steps, 8 * rows, 8 * columns, 3) * 127.5 + 127.5, 0, 255).numpy())
    return clips


def numbers_in(batch):
    return [[number_of(frame) for frame in frames] for frames in frames_in(batch)]


def seconds_in(batch, processor):
    text = processor.tokenizer.decode(batch["input_ids"][0])
    return [float(seconds) for seconds in re.findall(r"<([\d.]+) seconds>", text)]


def panning(frames, height=70, width=100):
    """Noise, in which another frame, filter or place shows."""
    noise = np.random.default_rng(0).integers(0, 256, (height, width + frames, 3), np.uint8)
    return [noise[:, index : index + width] for index in range(frames)]
