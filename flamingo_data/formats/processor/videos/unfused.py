"""The videos of any other processor. It is called on blank frames for the tokens, and later on the real ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from flamingo_data.formats.processor.calls import ProcessorOutput, call_with_markers
from flamingo_data.formats.processor.videos.plans import ClipPlan, VideoPath
from flamingo_data.formats.processor.videos.sampling import has_own_rule
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.families import Family, Rendered
from flamingo_data.media.families.family import Measure

_USUAL_FRAMES = 8


class UnfusedVideos(VideoPath):
    def __init__(self, processor: Any, marker: str, family: Family | None, probe: ClipPlan) -> None:
        self._processor, self._marker, self._family = processor, marker, family
        settings = processor.video_processor
        self.step = getattr(settings, "temporal_patch_size", None) or 1
        fields = self._call(probe, np.stack(list(probe.frames()))).fields
        self.field_names = frozenset(fields)
        # LLaVA-OneVision stacks a batch's clips, and has no mask for frames that only pad.
        self.needs_equal_counts = "pixel_values_videos" in fields and fields["pixel_values_videos"].ndim == 5
        if self.needs_equal_counts or not has_own_rule(settings):
            self.usual_frames = getattr(settings, "num_frames", None) or _USUAL_FRAMES

    def measure(self, plan: ClipPlan) -> Measure:
        called = self._call(plan, np.zeros((len(plan.indices), *plan.given_size, 3), np.uint8))
        return Measure(called.texts[0], called.patches[0])

    def load(self, plan: ClipPlan) -> Rendered | Mapping[str, Any]:
        fields = self._call(plan, np.stack(list(plan.frames()))).fields
        return (self._family and self._family.adopt(fields)) or fields

    def _call(self, plan: ClipPlan, frames: Pixels) -> ProcessorOutput:
        options = {"video_metadata": [[plan.metadata()]], "do_sample_frames": False}
        called = call_with_markers(
            self._processor, self._marker, 1, videos=[[frames]], input_data_format="channels_last", **options
        )
        image_token = str(getattr(self._processor, "image_token", None))
        if "video_grid_thw" in called.fields and image_token in called.texts[0]:
            return called._replace(fields=_as_images(called.fields))
        return called


def _as_images(fields: Mapping[str, Any]) -> dict[str, Any]:
    """GLM-4V treats a clip as one image for each pair of frames, but fails on a batch that has the fields of both."""
    [(frames, rows, columns)] = fields["video_grid_thw"]
    return {"pixel_values": fields["pixel_values_videos"], "image_grid_thw": np.tile([1, rows, columns], (frames, 1))}
