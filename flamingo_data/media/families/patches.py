"""The Qwen-VL models: an image keeps about its own size, and is cut into patches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flamingo_data.errors import BadSample
from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.families.family import Family, Measure, Rendered, Rows, images_of
from flamingo_data.media.pixels import Normalization


class Patches(Family):
    """A token stands for a square of `merge` by `merge` patches, which follow each other in the batch."""

    def __init__(self, processor: Any) -> None:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        super().__init__(processor)
        images, self._smart_resize = processor.image_processor, smart_resize
        self._side, self._merge, self._frames = images.patch_size, images.merge_size, images.temporal_patch_size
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
        (rows, columns), side, merge = self._grid(*pixels.shape[:2]), self._side, self._merge
        planes = np.ascontiguousarray(self.resized(pixels, (rows * side, columns * side)))
        # With each line of a patch as one item, the copy takes far fewer steps.
        lines = planes.view(f"V{side}").reshape(3, rows // merge, merge, side, columns // merge, merge)
        patches = np.ascontiguousarray(lines.transpose(0, 1, 4, 2, 5, 3)).view(np.uint8)
        return Rendered(patches.reshape(3, rows * columns, side * side), (rows, columns))

    def fields(self, rows: Rows) -> dict[str, Any]:
        images = images_of(rows)
        return {
            "pixel_values": Deferred(_flattened, [image.values for image in images], self._frames, self.normalization),
            "image_grid_thw": torch.tensor([(1, *image.size) for image in images]),
        }

    def read_back(self, batch: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int]]:
        grids, side, merge = batch["image_grid_thw"], self._side, self._merge
        for patches, (_, rows, columns) in zip(batch["pixel_values"].split(grids.prod(1).tolist()), grids.tolist()):
            squares = patches.view(rows // merge, columns // merge, merge, merge, 3, -1, side, side)[..., 0, :, :]
            yield squares.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * side, -1), len(patches) // merge**2


def _flattened(pool: BufferPool, images: Sequence[Pixels], frames: int, normalization: Normalization) -> torch.Tensor:
    """(patches, 3 * frames * side * side): a still image is a clip whose frames are the same."""
    counts, area = [image.shape[1] for image in images], images[0].shape[2]
    out = pool.empty((sum(counts), 3, frames, area), torch.float32)
    scratch = torch.empty(3 * max(counts) * area, dtype=torch.float32, device="cpu")
    for image, patches in zip(images, out.split(counts)):
        planes = scratch[: image.size].view(1, *image.shape)
        normalization.fill(planes, [image])
        np.copyto(patches.numpy(), planes.numpy().transpose(2, 1, 0, 3))
    return out.view(len(out), -1)
