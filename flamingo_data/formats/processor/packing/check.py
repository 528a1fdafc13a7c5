"""`check_packing`: whether a model gives each token of a packed batch the loss that it has alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.errors import ConfigError
from flamingo_data.formats.processor.adapter import Adapter
from flamingo_data.formats.processor.calls import noise
from flamingo_data.formats.processor.packing.layouts import RowLayout
from flamingo_data.formats.processor.writer import ModelExample
from flamingo_data.media.buffers import BufferPool
from flamingo_data.runtime.tensors import finish
from flamingo_data.text.encoder import TextEncoder

# Every example has it, so a trained model that sees a neighbour copies it, and its loss falls far.
_SENTENCE = "Seven green ladders argue about 481 quiet spoons, while a violet heron counts the harbour's stairs. "
# In nats: above the rounding of 32-bit and of 16-bit numbers, and below what a leak does.
_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.5
_PADDING = 8


def check_packing(model: Any, processor: Any, *, tolerance: float | None = None) -> RowLayout:
    """Return the `packing.layout` under which `model` keeps packed examples apart, or raise a `ConfigError`.

    It packs a few examples, and compares each token's loss with the one that it has alone, to within `tolerance` nats.
    Give it the model on the device and with the kernels that it will train with, before it is sharded.
    """
    adapter = Adapter(processor, TextEncoder(processor.tokenizer))
    if tolerance is None:
        tolerance = _TOLERANCE if torch.finfo(model.dtype).bits >= 32 else _HALF_TOLERANCE
    rate = getattr(getattr(model.config, "vision_config", None), "tokens_per_second", None)
    rotary, examples = adapter.rotary and replace(adapter.rotary, tokens_per_second=rate), _examples(adapter)
    layouts: dict[RowLayout, list[list[ModelExample]]] = {
        "rows": [examples, examples[::-1]],
        "one_row": [[*examples, *examples[::-1]]],
    }
    findings = []
    with _evaluating(model):
        alone = {id(each): next(_losses(model, adapter.collator.padded([each]), [[each]])) for each in examples}
        for layout, rows in layouts.items():
            batch = adapter.collator.packed(rows, sum(len(each.ids) for each in rows[0]) + _PADDING, rotary)
            try:
                packed = torch.cat([*_losses(model, batch, rows)])
            except Exception as error:  # Models refuse in many ways.
                findings.append(f"With {layout}, it raises {type(error).__name__}: {str(error).rstrip('.')}.")
                continue
            apart = (packed - torch.cat([alone[id(each)] for row in rows for each in row])).abs()
            if not (wrong := int((~(apart <= tolerance)).sum())):
                return layout
            findings.append(
                f"With {layout}, {wrong} of {len(apart)} tokens have another loss, by up to {apart.max():.2g}."
            )
    raise ConfigError(
        f"{type(model).__name__} does not keep packed examples apart. {' '.join(findings)} Turn packing off."
    )


def _examples(adapter: Adapter) -> list[ModelExample]:
    """Each has text where another has an image, which shows a model that looks a token's type up in the wrong place."""
    image, video = adapter.markers[IMAGE], adapter.markers.get(VIDEO)
    return [
        adapter.example(f"{image}{_SENTENCE}", [noise(90, 160)]),
        adapter.example(_SENTENCE * 2, []),
        *([adapter.example(f"Watch: {video}{_SENTENCE}", [noise(64, 96)], VIDEO)] if video else []),
        adapter.example(f"{_SENTENCE}{image}{_SENTENCE}", [noise(170, 70)]),
    ]


def _losses(model: Any, fields: dict[str, Any], rows: Sequence[Sequence[ModelExample]]) -> Iterator[torch.Tensor]:
    """For each example, the loss of each token after its first. Those of an image are left out."""
    batch = finish({name: value for name, value in fields.items() if name != "labels"}, BufferPool())
    for name, value in batch.items():
        if isinstance(value, torch.Tensor):
            batch[name] = value.to(model.device, model.dtype if name.startswith("pixel_values") else None)
    for row, logits in zip(rows, model(**batch).logits):
        start = 0
        for example in row:
            places = np.flatnonzero(example.labels[1:] >= 0)
            targets = torch.from_numpy(example.ids[places + 1]).to(logits.device)
            yield torch.nn.functional.cross_entropy(logits[start + places].float(), targets, reduction="none")
            start += len(example.ids)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Without dropout. Each part then goes back to its own mode, since a frozen tower may differ from the rest."""
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
