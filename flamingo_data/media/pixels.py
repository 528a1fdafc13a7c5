"""Resizing and normalising: in the compiled kernel if it was built, and otherwise in torch, with the same values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch

from flamingo_data.media.decoding import Pixels, kernel

Filter = Literal["bilinear", "bicubic", "lanczos"]
#: In the order of the kernel's numbers for them.
FILTERS = get_args(Filter)


class Crop(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class View(NamedTuple):
    """What is made of an image: `box` of it is resized to `size`, and `crop` of that is kept and flipped."""

    box: Crop
    size: tuple[int, int]
    crop: Crop
    filter: Filter = "bicubic"
    flip: bool = False
    upside_down: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3, self.crop.height, self.crop.width

    def for_kernel(self) -> tuple[Crop, tuple[int, int], Crop, int, bool]:
        return self.box, self.size, self.crop, FILTERS.index(self.filter), self.flip

    def of(self, pixels: Pixels, out: Pixels | None = None) -> Pixels:
        """From (H, W, 3), in any order in memory, to (3, h, w), which is written to `out` if that is given."""
        out = np.empty(self.shape, np.uint8) if out is None else out
        if kernel is None:
            out[...] = _in_torch(pixels, self)
        else:
            kernel.resize_array(pixels, self.for_kernel(), out)
        if self.upside_down:
            out[...] = out[:, ::-1]
        return out


class Patching(NamedTuple):
    """A patch is `side` by `side` pixels of `frames` frames. Those of each `merge` by `merge` follow each other."""

    side: int
    merge: int
    frames: int

    def count(self, clip: Pixels) -> int:
        frames, _, height, width = clip.shape
        return -(-frames // self.frames) * height * width // self.side**2

    def cut(self, clip: Pixels) -> Pixels:
        """(T, 3, H, W) to (patches, 3, frames, side * side). The last frame fills up the last patches."""
        (side, merge, frames), (length, _, height, width) = self, clip.shape
        whole = clip.take(range(length + -length % frames), axis=0, mode="clip")
        blocks = whole.reshape(-1, frames, 3, height // side // merge, merge, side, width // side // merge, merge, side)
        return blocks.transpose(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 3, frames, side * side)


def pixel_path() -> str:
    """What decodes and resizes on this machine, in words."""
    if kernel is None:
        return "libjpeg-turbo and torch, which is slower: install a C compiler, and then this package again"
    instructions = kernel.instructions()
    return f"the C kernel, with {instructions}" if instructions else "the C kernel, without AVX2 or NEON"


def resize(
    pixels: Pixels,
    size: tuple[int, int],
    crop: Crop | None = None,
    *,
    box: Crop | None = None,
    filter: Filter = "bicubic",
    flip: bool = False,
) -> Pixels:
    """Resize `box` of (H, W, 3) pixels to `size` with antialiasing, crop the result, and return it as (3, h, w)."""
    box, crop = box or Crop(0, 0, *pixels.shape[:2]), crop or Crop(0, 0, *size)
    return View(box, size, crop, filter, flip).of(pixels)


def _in_torch(pixels: Pixels, view: View) -> Pixels:
    pixels, (height, width) = pixels[view.box.slices], view.size
    if view.filter == "lanczos":
        image = torch.from_numpy(_lanczos(_lanczos(pixels.swapaxes(0, 1), width).swapaxes(0, 1), height))
        image = image.permute(2, 0, 1)
    else:
        image = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
        image = torch.nn.functional.interpolate(image, view.size, mode=view.filter, antialias=True)[0]
    image = image[(slice(None), *view.crop.slices)]
    return (image.flip(-1) if view.flip else image).numpy()


def _lanczos(pixels: Pixels, count: int) -> Pixels:
    """Resize the first axis in the kernel's arithmetic. torch lacks this filter."""
    scale = len(pixels) / count
    stretch = max(scale, 1.0)
    centres = scale * (np.arange(count)[:, None] + 0.5)
    taps = np.maximum((centres - 3 * stretch + 0.5).astype(int), 0) + np.arange(2 * int(np.ceil(3 * stretch)) + 1)
    distances = (taps - centres + 0.5) * (1 / stretch)
    exact = np.sinc(distances) * np.sinc(distances / 3) * (np.abs(distances) < 3) * (taps < len(pixels))
    exact /= exact.sum(axis=1, keepdims=True)
    bits = max(bits for bits in range(23) if int(0.5 + exact.max() * 2**bits) < 2**15)
    weights = np.trunc(exact * 2**bits + np.copysign(0.5, exact)).astype(np.int32)
    sums = np.full((count, *pixels.shape[1:]), 1 << (bits - 1), np.int32)
    for rows, weight in zip(taps.T, weights.T):
        sums += pixels.take(rows, axis=0, mode="clip") * weight[:, None, None]
    return (sums >> bits).clip(0, 255).astype(np.uint8)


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
        scale, offset = _on_device(self, images.device)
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

    def fill_patches(self, out: torch.Tensor, clips: Sequence[Pixels], patching: Patching) -> None:
        """Write the patches of (T, 3, H, W) clips, one after the other, into float32 `out`."""
        if kernel is not None:
            kernel.normalize_patches(list(clips), patching, *self._scale_and_offset, out.numpy())
            return
        scale, offset = np.array(self._scale_and_offset, np.float32)[..., None, None]
        for clip, part in zip(clips, out.split([*map(patching.count, clips)])):
            patches = patching.cut(clip)
            floats = part.numpy().reshape(patches.shape)
            np.add(np.multiply(patches, scale, out=floats), offset, out=floats)


@lru_cache(maxsize=64)
def _on_device(normalization: Normalization, device: torch.device) -> torch.Tensor:
    """Kept, because a copy from the host waits for all that the device has yet to do."""
    return torch.tensor(normalization._scale_and_offset, dtype=torch.float32, device=device)[..., None, None]
