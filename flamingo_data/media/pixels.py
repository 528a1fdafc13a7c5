"""Resizing and normalising: in the compiled kernel if it was built, and otherwise in torch, with the same values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from flamingo_data.media.decoding import Pixels

try:
    from flamingo_data.media import _kernel as kernel
except ImportError:
    kernel = None  # type: ignore[assignment]


class Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def resize(
    pixels: Pixels, size: tuple[int, int], crop: Crop | None = None, *, cubic: bool = True, flip: bool = False
) -> Pixels:
    """Resize (H, W, 3) pixels to `size` with antialiasing, crop the result, and return it as (3, h, w)."""
    top, left, height, width = crop = crop or Crop(0, 0, *size)
    if kernel is not None:
        out = np.empty((3, height, width), np.uint8)
        kernel.resize(np.ascontiguousarray(pixels), pixels.shape[:2], size, crop, cubic, flip, out)
        return out
    image = torch.from_numpy(np.require(pixels, requirements="CW"))[None].permute(0, 3, 1, 2)
    image = torch.nn.functional.interpolate(image, size, mode="bicubic" if cubic else "bilinear", antialias=True)
    image = image[0, :, top : top + height, left : left + width]
    return (image.flip(-1) if flip else image).contiguous().numpy()


@dataclass(frozen=True)
class Normalization:
    """`(byte / 255 - mean) / std` for each channel."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    @cached_property
    def _scale_and_offset(self) -> tuple[list[float], list[float]]:
        return [1 / (255 * std) for std in self.std], [-mean / std for mean, std in zip(self.mean, self.std)]

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Normalise uint8 (..., 3, H, W) on whatever device it is on."""
        scale, offset = torch.tensor(self._scale_and_offset, dtype=torch.float32, device=images.device)[..., None, None]
        return images.to(torch.float32, copy=True).mul_(scale).add_(offset)

    def fill(self, out: torch.Tensor, images: Sequence[Pixels | None]) -> None:
        """Write images of one shape into float32 `out`, and zeros for each None."""
        if kernel is not None:
            kernel.normalize(list(images), *self._scale_and_offset, out.numpy())
            return
        scale, offset = np.array(self._scale_and_offset, np.float32)[..., None, None]
        for slot, image in zip(out.numpy(), images):
            if image is None:
                slot.fill(0)
            else:
                np.add(np.multiply(image, scale, out=slot), offset, out=slot)
