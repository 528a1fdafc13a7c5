"""The Qwen-VL models: an image keeps about its own size, and is cut into patches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media.buffers import BufferPool, Deferred, finished_pixels
from flamingo_data.media.decoding import Bytes, Pixels
from flamingo_data.media.families.family import Family, Measure, Rendered, Rows, images_of
from flamingo_data.media.jpeg import LazyJpeg
from flamingo_data.media.pixels import Crop, Normalization, Patching, View


class Patches(Family):
    """A token stands for a square of `merge` by `merge` patches, which follow each other in the batch."""

    def __init__(self, processor: Any) -> None:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        super().__init__(processor)
        images, self._smart_resize = processor.image_processor, smart_resize
        self._side, self._merge = images.patch_size, images.merge_size
        self._patching = Patching(self._side, self._merge, images.temporal_patch_size)
        self._least = getattr(images, "min_pixels", None) or images.size["shortest_edge"]
        self._most = getattr(images, "max_pixels", None) or images.size["longest_edge"]

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        try:
            height, width = self._smart_resize(height, width, self._side * self._merge, self._least, self._most)
        except ValueError as error:
            raise BadSample("extreme_aspect_ratio", str(error)) from None
        return height // self._side, width // self._side

    def measure(self, height: int, width: int, alone: bool) -> Measure:
        rows, columns = self._grid(height, width)
        return Measure(self.token * (rows * columns // self._merge**2), rows * columns)

    def render(self, pixels: Pixels, alone: bool) -> Rendered:
        view = self._view(*pixels.shape[:2])
        return self._rendered(view.of(pixels, finished_pixels(view.shape)))

    def render_jpeg(self, data: Bytes, size: tuple[int, int], limits: Limits, alone: bool) -> Rendered:
        return self._rendered(LazyJpeg(data, size, limits, self._view(*size))())

    def _view(self, height: int, width: int) -> View:
        rows, columns = self._grid(height, width)
        size = rows * self._side, columns * self._side
        return View(Crop(0, 0, height, width), size, Crop(0, 0, *size), self.filter)

    def _rendered(self, planes: Pixels) -> Rendered:
        """A still image is a clip of one frame. Its patches are cut as it is normalised."""
        _, height, width = planes.shape
        return Rendered(planes[None], (height // self._side, width // self._side))

    def fields(self, rows: Rows) -> dict[str, Any]:
        images = images_of(rows)
        return {
            "pixel_values": Deferred(
                as_patches, [image.values for image in images], self._patching, self.normalization
            ),
            "image_grid_thw": torch.tensor([(1, *image.size) for image in images]),
        }

    def read_back(self, batch: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int]]:
        grids, side, merge = batch["image_grid_thw"], self._side, self._merge
        for patches, (_, rows, columns) in zip(batch["pixel_values"].split(grids.prod(1).tolist()), grids.tolist()):
            squares = patches.view(rows // merge, columns // merge, merge, merge, 3, -1, side, side)[..., 0, :, :]
            yield squares.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * side, -1), len(patches) // merge**2


def as_patches(
    pool: BufferPool, clips: Sequence[Pixels], patching: Patching, normalization: Normalization
) -> torch.Tensor:
    """(T, 3, H, W) clips as (patches, 3 * frames * side * side) floats."""
    out = pool.empty((sum(map(patching.count, clips)), 3 * patching.frames * patching.side**2), torch.float32)
    normalization.fill_patches(out, clips, patching)
    return out
