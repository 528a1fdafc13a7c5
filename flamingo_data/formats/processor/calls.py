"""Calls a processor to learn what it makes of images and videos."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.common.randomness import permutation


class ProcessorOutput(NamedTuple):
    #: One of each for each marker.
    texts: list[str]
    patches: list[int]
    #: Without those that have a value for each token.
    fields: Mapping[str, NDArray[Any]]


def call_with_markers(processor: Any, marker: str, count: int, **inputs: Any) -> ProcessorOutput:
    """With only the markers for a text, and EOS between them, its ids tell what each marker became."""
    tokenizer = processor.tokenizer
    text = tokenizer.eos_token.join([marker] * count)
    result = processor(text=[text], add_special_tokens=False, return_tensors="pt", **inputs)
    ids = result["input_ids"]
    written = tokenizer.decode(ids[0], skip_special_tokens=False, clean_up_tokenization_spaces=False)
    fields = {name: np.asarray(value) for name, value in result.items() if not is_per_token(name)}
    shape = next(value.shape for name, value in fields.items() if name.startswith("pixel_values"))
    patches = math.prod(shape[:-3]) if len(shape) > 3 else math.prod(shape[:-1])
    return ProcessorOutput(written.split(tokenizer.eos_token), [math.ceil(patches / count)] * count, fields)


def is_per_token(field: str) -> bool:
    """Whether a processor's field of this name has a value for each token."""
    return field in ("input_ids", "attention_mask") or field.endswith("token_type_ids")


def noise(height: int, width: int) -> Image.Image:
    """A shift by one pixel, or another filter, shows in it."""
    tile = (permutation(61 * 67 * 3, "probe") % 256).astype(np.uint8).reshape(61, 67, 3)
    return Image.fromarray(np.tile(tile, (height // 61 + 1, width // 67 + 1, 1))[:height, :width])


def as_file(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "BMP")
    return file.getvalue()
