"""Qwen-VL's and GLM-4V's positions in time, height and width. A model works them out, but not for a packed row."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flamingo_data.errors import ConfigError


@dataclass(frozen=True)
class Rotary:
    image_id: int
    video_id: int
    #: Patches along each side of a token.
    merge: int
    tokens_per_second: int | None = None

    def positions(self, fields: Mapping[str, Any], lengths: Sequence[int] | Any) -> NDArray[np.int64]:
        """(3, B, L), from 0 in each of the sequences that fill the rows."""
        ids = fields["input_ids"].reshape(-1)
        grids = {self.image_id: self._grids(fields, "image"), self.video_id: self._grids(fields, "video")}
        kinds = np.where(np.isin(ids, list(grids)), ids, -1)
        starts = {0, *np.cumsum(lengths).tolist()}
        edges = sorted({*starts, *(np.flatnonzero(np.diff(kinds)) + 1).tolist()})
        out, following = np.empty((3, len(ids)), np.int64), 0
        frames: NDArray[np.int64] = np.empty((3, 0), np.int64)
        for start, end in zip(edges, edges[1:]):
            following *= start not in starts
            if kinds[start] < 0:
                run = np.arange(end - start)[None]
            else:
                frames = frames if frames.size else next(grids[kinds[start]])
                run, frames = np.split(frames, [end - start], axis=1)
                run = run - run[:, :1]  # Qwen3-VL writes a video frame by frame, each like an image.
            out[:, start:end] = run + following
            following += int(run.max()) + 1
        return out.reshape(3, *fields["input_ids"].shape)

    def _grids(self, fields: Mapping[str, Any], kind: str) -> Iterator[NDArray[np.int64]]:
        steps: Any = repeat(1)
        if kind == "video" and "second_per_grid_ts" in fields and fields["video_grid_thw"][:, 0].max() > 1:
            if not self.tokens_per_second:
                raise ConfigError(
                    "Packing videos for Qwen2.5-VL needs the model's vision_config.tokens_per_second, and no "
                    "config.json lies beside the processor. Give it to the task: 'video: {tokens_per_second: 2}'."
                )
            steps = fields["second_per_grid_ts"] * self.tokens_per_second
        for (frames, rows, columns), step in zip(fields[f"{kind}_grid_thw"].tolist(), steps):
            grid = np.indices((frames, rows // self.merge, columns // self.merge)).reshape(3, -1)
            grid[0] = grid[0].astype(np.float32) * step
            yield grid
