"""`Family`: how one kind of vision-language model turns an image into tokens and pixels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Optional

import numpy as np
import torch

from flamingo_data.common.limits import Limits
from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.media.decoding import Bytes, Pixels, decode_sized
from flamingo_data.media.pixels import Filter, Normalization, resize

_FILTERS: dict[Any, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


class Measure(NamedTuple):
    #: What takes the place of the processor's image token.
    text: str
    #: What the vision tower gets: patches, or tiles.
    patches: int


class Rendered(NamedTuple):
    #: Its pixels, resized but not normalised.
    values: Pixels
    #: What the batch says of its height and width, if anything.
    size: tuple[int, int] = (0, 0)


#: For each row of a batch, for each example in it, its images.
Rows = Sequence[Sequence[Sequence[Rendered]]]


class Family(ABC):
    """Does the image work of one kind of Hugging Face processor.

    `alone` says whether an image is the only one of its example.
    """

    def __init__(self, processor: Any) -> None:
        images = processor.image_processor
        self.token = str(processor.image_token)
        self.filter, self.normalization = filter_of(images), normalization_of(images)

    @abstractmethod
    def measure(self, height: int, width: int, alone: bool) -> Measure:
        """An image's placeholder text and number of patches, from its size alone."""

    @abstractmethod
    def render(self, pixels: Pixels, alone: bool) -> Rendered:
        """Resize and cut (H, W, 3) pixels as the processor would, without normalising."""

    def render_jpeg(self, data: Bytes, size: tuple[int, int], limits: Limits, alone: bool) -> Rendered:
        """Decode and `render` a JPEG whose `plain_jpeg_size` is `size`. A family may do both in one step."""
        return self.render(decode_sized(data, size, limits, 0).pixels, alone)

    @abstractmethod
    def fields(self, rows: Rows) -> dict[str, Any]:
        """The image fields of a batch that has at least one image."""

    @abstractmethod
    def read_back(self, batch: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int]]:
        """For each image of a batch, a normalised (3, H, W) overview, and its number of image tokens."""

    def adopt(self, fields: Mapping[str, Any]) -> Rendered | None:
        """Convert a video that the processor has prepared, if this family puts frames in the image fields."""
        return None

    def resized(self, pixels: Pixels, *sizes: tuple[int, int]) -> Pixels:
        """(H, W, 3) to (3, h, w), through each size in turn, because processors round to bytes at each."""
        planes = pixels.transpose(2, 0, 1)
        for size in sizes:
            if size != planes.shape[1:]:
                planes = resize(planes.transpose(1, 2, 0), size, filter=self.filter)
        return planes

    def stacked(self, groups: Sequence[Sequence[Pixels]]) -> Deferred:
        """(groups, tiles, 3, H, W), with zeros after the tiles of each smaller group."""
        most = max(map(len, groups))
        slots = [tile for group in groups for tile in (*group, *[None] * (most - len(group)))]
        return Deferred(normalised, slots, (len(groups), most), self.normalization)


def filter_of(settings: Any) -> Filter:
    """`settings` is an image processor or a video processor."""
    return _FILTERS[int(settings.resample)]


def normalization_of(settings: Any) -> Normalization:
    if not settings.do_normalize:
        return Normalization()
    mean, std = (tuple(np.broadcast_to(each, 3).tolist()) for each in (settings.image_mean, settings.image_std))
    return Normalization(mean, std)


def normalised(
    pool: BufferPool, slots: Sequence[Optional[Pixels]], leading_shape: tuple[int, ...], normalization: Normalization
) -> torch.Tensor:
    shape = next(slot.shape for slot in slots if slot is not None)
    out = pool.empty((len(slots), *shape), torch.float32)
    normalization.fill(out, slots)
    return out.view(*leading_shape, *shape)


def images_of(rows: Rows) -> list[Rendered]:
    return [image for row in rows for example in row for image in example]
