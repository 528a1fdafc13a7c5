"""A user's image processor, run fused where that gives the same pixels, and as it is otherwise."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable, Optional

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.errors import ConfigError
from flamingo_data.limits import Limits
from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.media.decoding import Bytes, Decoded, Pixels, decode_sized, plain_jpeg_size
from flamingo_data.media.pixels import Crop, Normalization, resize
from flamingo_data.media.recipes import Recipe, is_from_transformers, recognise
from flamingo_data.randomness import permutation

logger = logging.getLogger("flamingo_data")

#: (3, H, W): bytes from a fused transform, and otherwise what the processor returned.
Processed = NDArray[Any]
Slots = Sequence[Optional[Processed]]

_MOST_GREY_LEVELS_APART = 2.01
# Larger and smaller than the usual sizes, with odd margins on either side.
_PROBE_SIZES = ((251, 340), (398, 263), (97, 120), (240, 243))


class ImageTransform:
    """`processor` is a callable from a PIL image to a tensor, a Hugging Face processor, or a `Recipe`."""

    def __init__(self, processor: Any, *, uint8: bool = False, fast_decode: bool = False) -> None:
        processor = getattr(processor, "image_processor", processor)
        self.uint8 = uint8
        self.recipe = processor if isinstance(processor, Recipe) else _checked_recipe(processor)
        # A fused transform leaves its processor behind, so a processor that cannot be pickled does no harm.
        self._processor = None if self.recipe else processor
        if not self.recipe and (uint8 or fast_decode):
            raise ConfigError(
                f"{'uint8_images' if uint8 else 'fast_decode'} needs an image processor that only resizes, "
                "centre-crops and normalises, such as open_clip's. Use one of that kind, or turn the option off."
            )
        # Twice the target leaves the antialiasing filter something to work on.
        self.least_side = 2 * int(np.max(self.recipe.size)) if self.recipe and fast_decode else 0
        with _probing():
            probe = self.apply(_probe(*_PROBE_SIZES[0]))
        if probe.ndim < 3 or probe.shape[-3] not in (1, 3, 4):
            raise ConfigError(
                f"The image processor must return (channels, height, width), not the shape {probe.shape}. "
                "Move the channels to the front, or use it in a Task of your own."
            )
        self._blank = probe.shape, probe.dtype

    def load(self, data: Bytes, limits: Limits, flip: bool = False) -> Processed:
        """Decode and transform an image, or raise `BadSample`."""
        return self.plan(data, limits, flip)()

    def plan(self, data: Bytes, limits: Limits, flip: bool = False) -> Callable[[], Processed]:
        """`load` in two steps: reading the header, and then the work on pixels."""
        size = plain_jpeg_size(data, limits)
        geometry = self.recipe.geometry(*size) if self.recipe and size else None

        def load() -> Processed:
            image = decode_sized(data, size, limits, self.least_side)
            return self._apply(image, flip, geometry if image[1:] == size else None)

        return load

    def apply(self, pixels: Pixels, flip: bool = False) -> Processed:
        """Transform (H, W, 3) pixels."""
        return self._apply(Decoded(pixels, *pixels.shape[:2]), flip)

    def _apply(self, image: Decoded, flip: bool, geometry: tuple[tuple[int, int], Crop] | None = None) -> Processed:
        if self.recipe:
            size, crop = geometry or self.recipe.geometry(image.height, image.width)
            return resize(image.pixels, size, crop, cubic=self.recipe.cubic, flip=flip)
        result = _call(self._processor, image.pixels)
        return np.ascontiguousarray(result[..., ::-1] if flip else result)

    def batch(self, slots: Slots, leading_shape: Sequence[int] = ()) -> Deferred:
        """Images as one (N, 3, H, W) or (*leading_shape, 3, H, W) tensor. Zeros fill each None, and pad the smaller."""
        normalization = self.recipe.normalization if self.recipe and not self.uint8 else None
        return Deferred(_stack, list(slots), tuple(leading_shape or [len(slots)]), normalization, self._blank)

    def stack(self, slots: Slots) -> torch.Tensor:
        """`batch`, at once."""
        deferred = self.batch(slots)
        return deferred.function(BufferPool(), *deferred.arguments)


def _stack(
    pool: BufferPool,
    slots: Slots,
    leading_shape: tuple[int, ...],
    normalization: Normalization | None,
    blank: tuple[tuple[int, ...], np.dtype[Any]],
) -> torch.Tensor:
    shapes = {image.shape for image in slots if image is not None} or {blank[0]}
    shape = tuple(map(max, zip(*shapes)))
    dtype = torch.float32 if normalization else torch.from_numpy(np.empty(0, blank[1])).dtype
    out = pool.empty((len(slots), *shape), dtype)
    if normalization and len(shapes) == 1:
        normalization.fill(out, slots)
    else:
        for slot, image in zip(out.numpy(), slots):
            if image is None or image.shape != shape:
                slot.fill(0)
            if image is not None:
                values = normalization(torch.from_numpy(image)).numpy() if normalization else image
                slot[tuple(map(slice, image.shape))] = values
    return out.view(*leading_shape, *shape)


def _call(processor: Any, pixels: Pixels) -> Processed:
    image = Image.fromarray(pixels)
    if is_from_transformers(processor):
        if image.height in (1, 3):  # transformers 4 would take the rows for channels.
            image = image.resize((2 * image.width, 2 * image.height), Image.Resampling.NEAREST)
        result = processor(image, return_tensors="pt")["pixel_values"][0]
    else:
        result = processor(image)
    if isinstance(result, torch.Tensor):
        result = (result.float() if result.dtype is torch.bfloat16 else result).detach().numpy()
    if not isinstance(result, np.ndarray):
        raise ConfigError(
            f"The image processor must return a tensor, not {type(result).__name__}. Does it end with ToTensor()?"
        )
    return result


def _checked_recipe(processor: Any) -> Recipe | None:
    if not callable(processor):
        raise ConfigError(f"image_processor must be a callable from a PIL image to a tensor, not {processor!r}.")
    recipe = recognise(processor)
    with _probing():
        if recipe and all(_agrees(recipe, processor, _probe(*size)) for size in _PROBE_SIZES):
            return recipe
    logger.info("The image processor is not a plain resize, crop and normalise, so it is called as it is.")
    return None


@contextmanager
def _probing() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The image processor fails on an RGB PIL image: {type(error).__name__}: {error}") from error


def _agrees(recipe: Recipe, processor: Any, pixels: Pixels) -> bool:
    theirs = _call(processor, pixels)
    ours = recipe(Image.fromarray(pixels)).numpy()
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    grey_levels = np.abs(theirs - ours).max(axis=(1, 2)) * 255 * np.array(recipe.normalization.std)
    return bool(grey_levels.max() <= _MOST_GREY_LEVELS_APART)


def _probe(height: int, width: int) -> Pixels:
    """Noise, in which a shift by one pixel or another filter shows."""
    tile = (permutation(61 * 67 * 3, "probe") % 256).astype(np.uint8).reshape(61, 67, 3)
    return np.ascontiguousarray(np.tile(tile, (7, 6, 1))[:height, :width])
