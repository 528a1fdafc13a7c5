"""LLaVA and Gemma 3: every image has one size and the same tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from flamingo_data.media.buffers import Deferred
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.families.family import Family, Measure, Rendered, Rows, images_of, normalised
from flamingo_data.media.pixels import resize
from flamingo_data.media.recipes import recognise


class WholeImages(Family):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        recipe = recognise(processor.image_processor)
        if recipe is None or getattr(processor.image_processor, "do_pan_and_scan", None):
            raise ValueError("it does more than resize and crop")
        self._recipe = recipe
        if hasattr(processor, "full_image_sequence"):
            self._text, self._tokens = processor.full_image_sequence, processor.image_seq_length
        else:
            _, (_, _, height, width) = recipe.geometry(1, 1)
            self._tokens = (height // processor.patch_size) * (width // processor.patch_size)
            self._tokens += processor.num_additional_image_tokens
            self._tokens -= processor.vision_feature_select_strategy == "default"
            self._text = self.token * self._tokens

    def measure(self, height: int, width: int, alone: bool) -> Measure:
        return Measure(self._text, 1)

    def render(self, pixels: Pixels, alone: bool) -> Rendered:
        return Rendered(resize(pixels, *self._recipe.geometry(*pixels.shape[:2]), filter=self.filter))

    def fields(self, rows: Rows) -> dict[str, Any]:
        images = [image.values for image in images_of(rows)]
        return {"pixel_values": Deferred(normalised, images, (len(images),), self.normalization)}

    def read_back(self, batch: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int]]:
        return ((image, self._tokens) for image in batch["pixel_values"])
