"""Families that cut an image into square tiles, and add an overview of the whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.families.family import Family, Measure, Rendered, Rows, images_of

_FAKE, _GLOBAL = "<fake_token_around_image>", "<global-img>"


class SplitImages(Family):
    """Idefics3 and SmolVLM stretch an image to whole tiles. The overview comes last."""

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        images, self._decode = processor.image_processor, processor.tokenizer.decode
        self._longest = images.size["longest_edge"] if images.do_resize else None
        self._side, self._splits = images.max_image_size["longest_edge"], images.do_image_splitting
        self._token_id, self._tokens = processor.tokenizer.convert_tokens_to_ids(self.token), processor.image_seq_len

    def _sizes(self, height: int, width: int) -> list[tuple[int, int]]:
        """The sizes that an image goes through, with the processor's order of floating-point steps."""

        def with_long_side(length: int) -> tuple[int, int]:
            ratio = width / height
            return (int(length / ratio), length) if width >= height else (length, int(length * ratio))

        def whole_tiles(length: int) -> int:
            return max(1, math.ceil(length / self._side)) * self._side

        if self._longest:
            rows, columns = with_long_side(self._longest)
            rows, columns = (rows + rows % 2, columns) if width >= height else (rows, columns + columns % 2)
            height, width = max(rows, 1), max(columns, 1)
        rows, columns = with_long_side(whole_tiles(max(height, width))) if self._splits else (1, 1)
        return [(height, width), (whole_tiles(rows), whole_tiles(columns))]

    def measure(self, height: int, width: int, alone: bool) -> Measure:
        rows, columns = (length // self._side for length in self._sizes(height, width)[-1])
        tile = self.token * self._tokens
        overview = f"{_FAKE}{_GLOBAL}{tile}{_FAKE}"
        if rows * columns == 1:
            return Measure(overview, 1)
        lines = ("".join(f"{_FAKE}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows))
        return Measure("\n".join([*lines, "", overview]), rows * columns + 1)

    def render(self, pixels: Pixels, alone: bool) -> Rendered:
        planes, square = self.resized(pixels, *self._sizes(*pixels.shape[:2])), (self._side, self._side)
        if planes.shape[1:] == square:
            return Rendered(np.ascontiguousarray(planes)[None])
        return Rendered(_tiles(planes, self.resized(planes.transpose(1, 2, 0), square), overview_first=False))

    def fields(self, rows: Rows) -> dict[str, Any]:
        tiles = [[tile for image in images_of([row]) for tile in image.values] for row in rows]
        mask = Deferred(_mask, list(map(len, tiles)), self._side)
        return {"pixel_values": self.stacked(tiles), "pixel_attention_mask": mask}

    def adopt(self, fields: Mapping[str, Any]) -> Rendered | None:
        mean, std = np.array([self.normalization.mean, self.normalization.std], np.float32)[..., None, None]
        return Rendered(np.rint((fields["pixel_values"][0] * std + mean) * 255).astype(np.uint8))

    def read_back(self, batch: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int]]:
        for ids, tiles in zip(batch["input_ids"], batch["pixel_values"]):
            starts, count = (ids == self._token_id).nonzero().flatten()[:: self._tokens].tolist(), 0
            for before, start, tile in zip([0, *starts], starts, tiles):
                count += self._tokens
                if self._decode(ids[before:start]).rstrip().endswith(_GLOBAL):
                    yield tile, count
                    count = 0


class AnyResolution(Family):
    """LLaVA-OneVision fits a lone image into the best of its grids, after the overview. Of several, each is a tile."""

    def __init__(self, processor: Any) -> None:
        from transformers.image_processing_utils import select_best_resolution

        super().__init__(processor)
        images, self._best = processor.image_processor, select_best_resolution
        self._side, self._grids = images.size["height"], images.image_grid_pinpoints
        self._fill = np.array([int(255 * channel) for channel in images.image_mean], np.uint8)
        self._tile_tokens, self._grid_tokens = processor.num_image_tokens + 1, processor._get_number_of_features
        self._dropped = int(processor.vision_feature_select_strategy == "default")

    def _tokens(self, height: int, width: int, alone: bool) -> int:
        tokens = self._grid_tokens(height, width, self._side, self._side) if alone else self._tile_tokens
        return int(tokens - self._dropped)

    def measure(self, height: int, width: int, alone: bool) -> Measure:
        tiles = math.prod(self._best((height, width), self._grids)) // self._side**2 if alone else 0
        return Measure(self.token * self._tokens(height, width, alone), tiles + 1)

    def render(self, pixels: Pixels, alone: bool) -> Rendered:
        (height, width, _), square = pixels.shape, (self._side, self._side)
        if not alone:
            padded = _centred(pixels.transpose(2, 0, 1), (max(height, width),) * 2, self._fill[:, None, None])
            return Rendered(
                np.ascontiguousarray(self.resized(padded.transpose(1, 2, 0), square))[None], (height, width)
            )
        rows, columns = self._best((height, width), self._grids)
        if columns / width < rows / height:
            size = min(math.ceil(height * (columns / width)), rows), columns
        else:
            size = rows, min(math.ceil(width * (rows / height)), columns)
        planes = _centred(self.resized(pixels, size), (rows, columns), 0)
        return Rendered(_tiles(planes, self.resized(pixels, square), overview_first=True), (height, width))

    def fields(self, rows: Rows) -> dict[str, Any]:
        images = images_of(rows)
        return {
            "pixel_values": self.stacked([list(image.values) for image in images]),
            "image_sizes": torch.tensor([image.size for image in images]),
            "batch_num_images": torch.tensor([len(example) for row in rows for example in row if example]),
        }

    def read_back(self, batch: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int]]:
        lone = [count == 1 for count in batch["batch_num_images"].tolist() for _ in range(count)]
        for tiles, (height, width), alone in zip(batch["pixel_values"], batch["image_sizes"].tolist(), lone):
            yield tiles[0], self._tokens(height, width, alone)


def _tiles(planes: Pixels, overview: Pixels, overview_first: bool) -> Pixels:
    """(N, 3, side, side), row by row."""
    side = overview.shape[-1]
    grid = planes.reshape(3, planes.shape[1] // side, side, -1, side).transpose(1, 3, 0, 2, 4)
    out = np.empty((len(grid) * len(grid[0]) + 1, *overview.shape), np.uint8)
    out[0 if overview_first else -1] = overview
    (out[1:] if overview_first else out[:-1]).reshape(grid.shape)[:] = grid
    return out


def _centred(planes: Pixels, size: tuple[int, ...], fill: Any) -> Pixels:
    _, height, width = planes.shape
    rows, columns = size
    top, left = (rows - height) // 2, (columns - width) // 2
    out = np.full((3, *size), fill, np.uint8)
    out[:, top : top + height, left : left + width] = planes
    return out


def _mask(pool: BufferPool, counts: Sequence[int], side: int) -> torch.Tensor:
    """As booleans. The processor's 64-bit mask is two thirds of the size of the pixels."""
    out = pool.empty((len(counts), max(counts), side, side), torch.bool)
    for row, count in zip(out.numpy(), counts):
        row[:count], row[count:] = True, False
    return out
