"""The videos of the Qwen-VL models and of SmolVLM. Their sizes and wording are asked of the processor."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from flamingo_data.documents.videos import ClipRequest
from flamingo_data.errors import BadSample
from flamingo_data.formats.processor.videos.plans import ClipPlan, FrameSize, VideoPath
from flamingo_data.media.buffers import Deferred, finished_pixels
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.families import Rendered
from flamingo_data.media.families.family import Measure, filter_of, normalization_of
from flamingo_data.media.families.patches import as_patches
from flamingo_data.media.pixels import Crop, Normalization, Patching, View


class ClipPatches(NamedTuple):
    """`pixel_values_videos`, which stay bytes until they reach the trainer's process."""

    frames: Pixels  # (T, 3, H, W)
    patching: Patching
    normalization: Normalization

    @staticmethod
    def joined(clips: Sequence[ClipPatches]) -> Deferred:
        return Deferred(as_patches, [clip.frames for clip in clips], clips[0].patching, clips[0].normalization)


class _FusedVideos(VideoPath):
    def __init__(self, processor: Any, marker: str) -> None:
        self._processor, self._marker, self._settings = processor, marker, processor.video_processor
        self._filter = filter_of(self._settings)

    def _resize(self, frame: Pixels, size: tuple[int, int], out: Pixels | None = None) -> Pixels:
        return View(Crop(0, 0, *frame.shape[:2]), size, Crop(0, 0, *size), self._filter).of(frame, out)

    def _text(self, plan: ClipPlan, **fields: Any) -> str:
        written = self._processor.replace_video_token({"video_metadata": [plan.metadata()], **fields}, video_idx=0)
        [text], _ = self._processor.get_text_with_replacements([self._marker], videos_replacements=[written])
        return str(text)


class PatchedVideos(_FusedVideos):
    """Qwen-VL cuts a clip into patches that are `step` frames deep, and writes a token for each square of them."""

    def __init__(self, processor: Any, marker: str) -> None:
        super().__init__(processor, marker)
        settings = self._settings
        self.step, self._side, self._merge = settings.temporal_patch_size, settings.patch_size, settings.merge_size
        self._square, self._normalization = self._side * self._merge, normalization_of(settings)
        self._tells_seconds = "second_per_grid_ts" in processor.model_input_names

    def sized(self, plan: ClipPlan, request: ClipRequest) -> ClipPlan:
        given, square = plan.given_size, self._square
        size = self._own_size(len(plan.indices), given)
        if request.size:
            size = FrameSize(*(max(1, round(side / square)) * square for side in request.size))
        elif size.area > (most := request.most_pixels(self._steps(plan))):
            size = given.within(most, square)
        elif request.min_pixels and size.area < request.min_pixels:
            size = given.covering(request.min_pixels, square)
        return plan._replace(size=size)

    def _own_size(self, count: int, given: FrameSize) -> FrameSize:
        """The processor resizes a batch of no clips at no cost, and its shape tells the size."""
        settings, nothing = self._settings, torch.empty((0, count, 3, *given), dtype=torch.uint8, device="cpu")
        options = {"factor": self._square, "temporal_factor": self.step}
        options["cap_pixels_per_frame"] = getattr(settings, "cap_pixels_per_frame", None)
        try:
            return FrameSize(*settings.resize(nothing, settings.size, settings.resample, **options).shape[-2:])
        except ValueError as error:
            raise BadSample("extreme_aspect_ratio", str(error)) from None

    def smaller_sizes(self, plan: ClipPlan) -> list[FrameSize]:
        shape = plan.given_size
        areas = range(plan.size.area - self._square**2, 0, -(self._square**2))
        sizes = {shape.within(area, self._square) for area in areas}
        return sorted((size for size in sizes if size.area < plan.size.area), reverse=True)

    def frame_tokens(self, size: FrameSize) -> int:
        return size.area // self._square**2

    def _steps(self, plan: ClipPlan) -> int:
        return math.ceil(len(plan.indices) / self.step)

    def _grid(self, plan: ClipPlan) -> tuple[int, int, int]:
        return self._steps(plan), plan.size.height // self._side, plan.size.width // self._side

    def measure(self, plan: ClipPlan) -> Measure:
        grid = self._grid(plan)
        return Measure(self._text(plan, video_grid_thw=torch.tensor([grid], device="cpu")), math.prod(grid))

    def load(self, plan: ClipPlan) -> Mapping[str, Any]:
        frames = finished_pixels((len(plan.indices), 3, *plan.size))
        for frame, out in zip(plan.frames(), frames):
            self._resize(frame, plan.size, out)
        patching = Patching(self._side, self._merge, self.step)
        fields = {
            "pixel_values_videos": ClipPatches(frames, patching, self._normalization),
            "video_grid_thw": np.array([self._grid(plan)], np.int64),
        }
        if self._tells_seconds:
            fields["second_per_grid_ts"] = np.array([self.step / plan.metadata().sampled_fps], np.float32)
        return fields

    def read_back(self, batch: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int]]:
        grids, side, merge = batch["video_grid_thw"], self._side, self._merge
        for clip, (steps, rows, columns) in zip(
            batch["pixel_values_videos"].split(grids.prod(1).tolist()), grids.tolist()
        ):
            for squares in clip.view(steps, rows // merge, columns // merge, merge, merge, 3, -1, side, side):
                frame = squares[..., 0, :, :].permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * side, -1)
                yield as_bytes(frame, self._normalization), rows * columns // merge**2


class TiledVideos(_FusedVideos):
    """SmolVLM stretches each frame to one tile, which the model takes as an image."""

    def __init__(self, processor: Any, marker: str) -> None:
        from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size

        super().__init__(processor, marker)
        self._with_long_side = get_resize_output_image_size
        self._side = self._settings.max_image_size["longest_edge"]

    def frame_tokens(self, size: FrameSize) -> int:
        return int(self._processor.image_seq_len)

    def measure(self, plan: ClipPlan) -> Measure:
        return Measure(self._text(plan), len(plan.indices))

    def load(self, plan: ClipPlan) -> Rendered:
        tiles = finished_pixels((len(plan.indices), 3, self._side, self._side))
        nothing = torch.empty((0, *plan.given_size), device="cpu")
        between = self._with_long_side(nothing, self._settings.size["longest_edge"])
        for frame, out in zip(plan.frames(), tiles):  # The processor rounds to bytes at both sizes.
            self._resize(self._resize(frame, between).transpose(1, 2, 0), (self._side, self._side), out)
        return Rendered(tiles)


#: By the exact class, since a subclass may do anything.
FUSED_VIDEOS: dict[str, type[_FusedVideos]] = {
    "Qwen2VLProcessor": PatchedVideos,
    "Qwen2_5_VLProcessor": PatchedVideos,
    "Qwen3VLProcessor": PatchedVideos,
    "SmolVLMProcessor": TiledVideos,
}


def as_bytes(image: torch.Tensor, normalization: Normalization) -> torch.Tensor:
    """What was normalised to this (3, H, W) image."""
    mean, std = torch.tensor([normalization.mean, normalization.std])[..., None, None]
    return ((image * std + mean) * 255).round().clamp(0, 255).byte()
