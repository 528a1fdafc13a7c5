"""Tensors as small embedded JPEGs."""

from __future__ import annotations

import base64
import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from flamingo_data.media.pixels import Normalization
from flamingo_data.media.transform import ImageTransform
from flamingo_data.tools.preview.markup import Html, tag

_LONGEST_SIDE = 256


class Levels(NamedTuple):
    """The values that black and white have in a tensor: one for all channels, or (3, 1, 1)."""

    black: torch.Tensor
    white: torch.Tensor

    @classmethod
    def of_normalization(cls, normalization: Normalization) -> Levels:
        return cls(*(normalization(torch.full((3, 1, 1), level, dtype=torch.uint8)) for level in (0, 255)))

    @classmethod
    def of_transform(cls, transform: ImageTransform) -> Levels | None:
        """An unknown processor is shown a black and a white image. None if it does not return pictures."""
        if transform.recipe:
            return cls.of_normalization(transform.recipe.normalization)
        probes = [torch.from_numpy(transform.probe(np.full((64, 64, 3), level, np.uint8))) for level in (0, 255)]
        if not is_picture(probes[0]):
            return None
        return cls(*(probe.float().flatten(1).median(1).values[:, None, None] for probe in probes))

    @classmethod
    def spanning(cls, values: torch.Tensor) -> Levels:
        """For values of unknown scale: the least becomes black and the greatest white."""
        return cls(*values.float().nan_to_num(0, 0, 0).aminmax())


def is_picture(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 3 and len(tensor) in (1, 3) and tensor.numel() > 0 and not tensor.is_complex()


def picture(tensor: torch.Tensor, levels: Levels | None = None) -> Html:
    """From (3, H, W) or (1, H, W). Bytes are shown as they are."""
    if tensor.dtype != torch.uint8:
        black, white = levels or Levels.spanning(tensor)
        tensor = ((tensor.float() - black) / (white - black) * 255).nan_to_num(127).round().clamp(0, 255).byte()
    image = Image.fromarray(tensor.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
    size = f"{image.width} × {image.height}"
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=88, subsampling=0)
    source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("img", src=source, alt=f"A picture of {size} pixels", title=size)
