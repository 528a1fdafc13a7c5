"""Which tokens an OpenFlamingo model trains on."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from flamingo_data.errors import ConfigError
from flamingo_data.text.encoder import END_OF_CHUNK, IMAGE

IGNORED = -100


def make_labels(input_ids: torch.Tensor, tokenizer: Any, interleaved: bool = True) -> torch.Tensor:
    """Unshifted labels for (..., L) ids, on their device, with -100 on padding and on `<image>`.

    With `interleaved`, also on text before the first `<image>`, and between `<|endofchunk|>` and the next `<image>`.
    """
    image_id = _marker_id(tokenizer, IMAGE)
    ignored = input_ids == image_id
    if tokenizer.pad_token_id is not None:
        ignored |= input_ids == tokenizer.pad_token_id
    if interleaved:
        trained = inside_chunks(input_ids.cpu().numpy(), image_id, _marker_id(tokenizer, END_OF_CHUNK))
        ignored |= ~torch.from_numpy(trained).to(input_ids.device)
    return input_ids.masked_fill(ignored, IGNORED)


def inside_chunks(ids: NDArray[Any], image_id: int, end_id: int) -> NDArray[np.bool_]:
    """True after each `<image>`, up to and including the next `<|endofchunk|>`, along the last axis."""
    places = np.arange(1, ids.shape[-1] + 1)
    is_image, is_end = ids == image_id, ids == end_id
    last_image = np.maximum.accumulate(places * is_image, axis=-1)
    last_end = np.maximum.accumulate(places * is_end, axis=-1)
    inside = np.zeros(ids.shape, bool)
    inside[..., 1:] = (last_image > last_end)[..., :-1]
    return inside & ~is_image


def _marker_id(tokenizer: Any, marker: str) -> int:
    marker_id = tokenizer.convert_tokens_to_ids(marker)
    if marker_id is None or tokenizer.convert_ids_to_tokens(marker_id) != marker:
        raise ConfigError(f"The tokenizer has no {marker} token. Pass the tokenizer that the loader was given.")
    return int(marker_id)
