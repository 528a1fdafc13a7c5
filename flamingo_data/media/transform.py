"""Runs a user's image processor: fused with decoding where that gives the same pixels, and otherwise unfused."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Optional

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.media.crops import RandomPlace
from flamingo_data.media.decoding import Bytes, Decoded, Pixels, decode_reduced, decode_sized, plain_jpeg_size
from flamingo_data.media.jpeg import LazyJpeg, view_of
from flamingo_data.media.jpeg import checking_only as checking_only
from flamingo_data.media.jpeg import is_checking as is_checking
from flamingo_data.media.pixels import Normalization, View, pixel_path
from flamingo_data.media.recipes import Recipe, is_from_transformers, pinned, recognise
from flamingo_data.media.seeding import DrawingFrom, Seeded, noise, seeded_generators, seeded_if_random

logger = logging.getLogger("flamingo_data")

#: (3, H, W): bytes from a fused transform, and otherwise what the processor returned.
Processed = NDArray[Any]
Slots = Sequence[Optional[Processed]]

#: Between the fused path's pixels and the processor's.
MOST_GREY_LEVELS_APART = 2.01
_REMEMBERED_VIEWS = 2048
# Larger and smaller than the usual sizes, with odd margins on either side.
_PROBE_SIZES = ((251, 340), (398, 263), (97, 120), (240, 243))


class ImageTransform:
    """Turns image bytes into processed pixels, and those into a batch.

    `processor` is a callable from a PIL image to a tensor, a Hugging Face processor, or a `Recipe`.
    """

    def __init__(self, processor: Any, *, uint8: bool = False, fast_decode: bool = False) -> None:
        processor = getattr(processor, "image_processor", processor)
        self.uint8 = uint8
        self.recipe = processor if isinstance(processor, Recipe) else _checked_recipe(processor)
        if not self.recipe and (uint8 or fast_decode):
            raise ConfigError(
                f"{'uint8_images' if uint8 else 'fast_decode'} needs an image processor that only resizes, "
                "crops, flips and normalises, such as open_clip's. Use one of that kind, or turn the option off."
            )
        if self.recipe:
            logger.info("Images are decoded and resized by %s.", pixel_path())
        # Twice the target leaves the antialiasing filter something to work on.
        self.least_side = 2 * int(np.max(self.recipe.size)) if self.recipe and fast_decode else 0
        #: Whether `load_lazily` needs the sample's seed at once.
        self.draws_its_view = bool(self.recipe and self.recipe.is_random)
        self._views: dict[tuple[tuple[int, int], bool], View] = {}
        # A fused transform leaves its processor behind, so a processor that cannot be pickled does no harm.
        self._processor: Any = None
        if not self.recipe:
            probes = [Image.fromarray(noise(size)) for size in sorted(_PROBE_SIZES)]
            self._processor = seeded_if_random(_as_function(processor), probes)
        #: Whether the processor draws from generators that threads share, so that only one at a time can call it.
        self.takes_turns = isinstance(self._processor, Seeded)
        with _probing():
            probe = self.probe(noise(_probe_size(self.recipe, _PROBE_SIZES[0])))
        if probe.ndim < 3 or probe.shape[-3] not in (1, 3, 4):
            raise ConfigError(
                f"The image processor must return (channels, height, width), not the shape {probe.shape}. "
                "Move the channels to the front, or use it in a Task of your own."
            )
        self._blank = probe.shape, probe.dtype

    def load(self, data: Bytes, limits: Limits, flip: bool = False) -> Processed:
        """Decode and transform an image, or raise `BadSample`."""
        return self.load_lazily(data, limits, flip)()

    def load_lazily(self, data: Bytes, limits: Limits, flip: bool = False) -> Callable[[], Processed]:
        """Check the header now, and return a function that decodes and transforms.

        `decode_together` can run several of those in one go.
        """
        size, recipe = plain_jpeg_size(data, limits), self.recipe
        if not recipe:
            return lambda: self.apply(decode_sized(data, size, limits, 0).pixels, flip)
        if size:
            return LazyJpeg(
                data, size, limits, self._views.get((size, flip)) or self._view(recipe, size, flip), self.least_side
            )
        return lambda: _fused(recipe, decode_reduced(data, limits, recipe.needed_side), flip)

    def _view(self, recipe: Recipe, size: tuple[int, int], flip: bool) -> View:
        view = recipe.view(*size, flip)
        if not self.draws_its_view and len(self._views) < _REMEMBERED_VIEWS:
            self._views[size, flip] = view
        return view

    def apply(self, pixels: Pixels, flip: bool = False) -> Processed:
        """Transform (H, W, 3) pixels."""
        if self.recipe:
            return _fused(self.recipe, Decoded(pixels, *pixels.shape[:2]), flip)
        # The image is flipped and not the result, which may be tiles.
        return np.ascontiguousarray(_call(self._processor, pixels[:, ::-1] if flip else pixels))

    def probe(self, pixels: Pixels) -> Processed:
        """Like `apply`, with a fixed seed, for a test image that belongs to no sample."""
        with DrawingFrom():
            return self.apply(pixels)

    def batch(self, slots: Slots, leading_shape: Sequence[int] = ()) -> Deferred:
        """Images as one (N, 3, H, W) or (*leading_shape, 3, H, W) tensor. Zeros fill each None, and pad the smaller."""
        normalization = self.recipe.normalization if self.recipe and not self.uint8 else None
        return Deferred(_stack, list(slots), tuple(leading_shape or [len(slots)]), normalization, self._blank)

    def stack(self, slots: Slots) -> torch.Tensor:
        """Like `batch`, but returns the tensor now."""
        deferred = self.batch(slots)
        return deferred.function(BufferPool(), *deferred.arguments)


def _fused(recipe: Recipe, image: Decoded, flip: bool) -> Processed:
    return view_of(image, recipe.view(image.height, image.width, flip))


def _stack(
    pool: BufferPool,
    slots: Slots,
    leading_shape: tuple[int, ...],
    normalization: Normalization | None,
    blank: tuple[tuple[int, ...], np.dtype[Any]],
) -> torch.Tensor:
    blank_shape, blank_dtype = blank
    shapes = {image.shape for image in slots if image is not None} or {blank_shape}
    shape = tuple(map(max, zip(*shapes)))
    dtype = torch.float32 if normalization else torch.from_numpy(np.empty(0, blank_dtype)).dtype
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


def _as_function(processor: Any) -> Any:
    return partial(_call_transformers, processor) if is_from_transformers(processor) else processor


def _call_transformers(processor: Any, image: Image.Image) -> Any:
    if image.height in (1, 3):  # transformers 4 would take the rows for channels.
        image = image.resize((2 * image.width, 2 * image.height), Image.Resampling.NEAREST)
    return processor(image, return_tensors="pt")["pixel_values"][0]


def _call(processor: Any, pixels: Pixels) -> Processed:
    result = processor(Image.fromarray(pixels))
    if isinstance(result, torch.Tensor):
        result = (result.float() if result.dtype is torch.bfloat16 else result).detach().numpy()
    if not isinstance(result, np.ndarray):
        raise ConfigError(
            f"The image processor must return a tensor, not {type(result).__name__}. Does it end with ToTensor()?"
        )
    return result


def _checked_recipe(processor: Any) -> Recipe | None:
    """The processor's `Recipe`, if it has one that gives the same pixels on test images."""
    if not callable(processor):
        raise ConfigError(f"image_processor must be a callable from a PIL image to a tensor, not {processor!r}.")
    recipe = recognise(processor)
    with _probing():
        if recipe and all(_matches_processor(recipe, processor, size) for size in _PROBE_SIZES):
            return recipe
    logger.info("The image processor is not a plain resize, crop and normalise, so it runs unfused.")
    return None


@contextmanager
def _probing() -> Iterator[None]:
    try:
        with DrawingFrom(), seeded_generators():
            yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The image processor fails on an RGB PIL image: {type(error).__name__}: {error}") from error


def _matches_processor(recipe: Recipe, processor: Any, size: tuple[int, int]) -> bool:
    pixels = noise(_probe_size(recipe, size))
    view = recipe.view(*pixels.shape[:2])
    theirs = _call(pinned(processor, view) if recipe.is_random else _as_function(processor), pixels)
    ours = recipe.normalization(torch.from_numpy(view.of(pixels))).numpy()
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    grey_levels = np.abs(theirs - ours).max(axis=(1, 2)) * 255 * np.array(recipe.normalization.std)
    return bool(grey_levels.max() <= MOST_GREY_LEVELS_APART)


def _probe_size(recipe: Recipe | None, size: tuple[int, int]) -> tuple[int, int]:
    """A probe's size, with room for a crop that no resize comes before."""
    crop_height, crop_width = recipe.region.size if recipe and isinstance(recipe.region, RandomPlace) else (0, 0)
    height, width = size
    return height + crop_height, width + crop_width
