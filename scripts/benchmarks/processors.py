"""Chats for SmolVLM and Qwen2-VL, against a `DataLoader` with as many workers whose collator calls the processor.

Both read the same captioned images. The `DataLoader` has them in memory, and its labels only mask the padding.
"""

from __future__ import annotations

import io
import statistics
import sys
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import transformers
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.setting import Rows, Setting
from flamingo_data import Loader

PROMPT = "Describe this image."
SAMPLES, WARM_UP_BATCHES = 1024, 4
QWEN_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\\n' }}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
)


def measure(setting: Setting) -> Rows:
    rows = []
    smolvlm = transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    for data in (data for data in setting.sets if data.kind == "image_text"):
        pairs = data.pairs(SAMPLES)
        for model, processor, batch_size in (("SmolVLM", smolvlm, 2), ("Qwen2-VL", _qwen(setting.tokenizer), 16)):
            keys = {"batch_size": batch_size, "batches_per_epoch": sys.maxsize, "workers": setting.workers}
            task = {"type": "conversation", "caption_prompts": PROMPT}
            collate = partial(_collate, processor)
            dataset: Any = pairs * 1000
            theirs = DataLoader(dataset, batch_size, num_workers=setting.workers, collate_fn=collate)
            rates = []
            for _ in range(setting.rounds):
                with Loader.from_config(keys, sources=data.shards, task=task, processor=processor) as ours:
                    rate = _rate(ours, setting.seconds)
                rates.append((rate, _rate(theirs, setting.seconds)))
            fused, called = (batch_size * statistics.median(each) for each in zip(*rates))
            figures = {"flamingo_data /s": fused, "DataLoader /s": called, "speed-up": fused / called}
            rows.append({"data": data.name, "model": model, **figures})
    return rows


def qwen_tokenizer(name: str) -> Any:
    """The benchmark's tokenizer with Qwen's special tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|pad|>", model_max_length=sys.maxsize)
    tokens = ("im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer.add_tokens([f"<|{token}|>" for token in tokens], special_tokens=True)
    return tokenizer


def _qwen(tokenizer_name: str) -> Any:
    """Qwen2-VL's processor with its default settings."""
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2VLProcessor(images, qwen_tokenizer(tokenizer_name), videos, chat_template=QWEN_TEMPLATE)


def _collate(processor: Any, pairs: list[tuple[bytes, bytes]]) -> Any:
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
    chats = [
        [question, {"role": "assistant", "content": [{"type": "text", "text": text.decode()}]}] for _, text in pairs
    ]
    images = [[Image.open(io.BytesIO(data)).convert("RGB")] for data, _ in pairs]
    batch = processor(text=processor.apply_chat_template(chats), images=images, padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def _rate(loader: Iterable[Any], seconds: float) -> float:
    """Batches per second."""
    batches, count = iter(loader), 0
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        next(batches)
        count += 1
    return count / elapsed
