"""Bounds on input and on patience. Users change them with `limits={...}`."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from flamingo_data.checks import Count, Model, NonNegative, Positive, validate

MB = 1 << 20


class Limits(Model):
    """Bounds on input and on patience."""

    shards: Count = Field(2_000_000, description="Shards that a source may name.")
    member_bytes: Count = Field(1024 * MB, description="Bytes in one member of a sample.")
    header_bytes: Count = Field(1 * MB, description="Bytes in a tar's extended header.")
    text_bytes: Count = Field(32 * MB, description="Bytes in a text or JSON member.")
    json_depth: Count = Field(200, description="Levels of nesting in JSON.")
    matrix_cells: Count = Field(2_000_000, description="Cells in a document's similarity matrix.")
    pixels: Count = Field(150_000_000, description="Pixels in an image.")
    aspect_ratio: Positive = Field(500, description="An image's long side over its short side.")
    frame_pixels: Count = Field(36_000_000, description="Pixels in a video's frame.")
    clip_frames: Count = Field(1_000_000, description="Frames in a clip.")

    stall_seconds: Positive = Field(60, description="Seconds that a store may stay silent.")
    retries: NonNegative = Field(8, description="Further attempts at a store that fails.")
    pipe_retries: NonNegative = Field(3, description="Further attempts at a pipe that fails.")

    skips_at_start: Count = Field(2_000, description="Skipped samples before the first usable one.")
    skips_in_a_row: Count = Field(50_000, description="Skipped samples in a row after that.")
    shards_in_a_row: Count = Field(1_000, description="Shards in a row that give no sample.")

    @classmethod
    def of(cls, value: Any) -> Limits:
        return validate(cls, value or {}, "limits")

    def exceeded(self, name: str, what: str) -> str:
        """Word a refusal so that it names the limit to raise."""
        return f"{what}, past the limit of {getattr(self, name):,.15g}; raise limits.{name} to allow it"
