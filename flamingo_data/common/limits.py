"""Bounds on input and on waiting. Users change them with `limits={...}`."""

from __future__ import annotations

from flamingo_data.common.checks import Count, Model, NonNegative, Positive, option

MB = 1 << 20


class Limits(Model):
    """Bounds on input and on waiting."""

    shards: Count = option(2_000_000, "Shards that a source may name.")
    member_bytes: Count = option(1024 * MB, "Bytes in one member of a sample.")
    header_bytes: Count = option(1 * MB, "Bytes in a PAX header or a long name.")
    text_bytes: Count = option(32 * MB, "Bytes in a text or JSON member.")
    json_depth: Count = option(200, "Levels of nesting in JSON.")
    json_values: Count = option(2_500_000, "Values in one JSON member.")
    matrix_cells: Count = option(2_000_000, "Cells in a document's similarity matrix.")
    pixels: Count = option(150_000_000, "Pixels in an image.")
    aspect_ratio: Positive = option(500, "An image's long side over its short side.")
    frame_pixels: Count = option(36_000_000, "Pixels in a video's frame.")
    clip_frames: Count = option(1_000_000, "Frames in a clip.")

    stall_seconds: Positive = option(60, "Seconds that a store may stay silent.")
    least_bytes_per_second: NonNegative = option(1024, "The rate under which a transfer counts as stalled.")
    outage_seconds: Positive = option(900, "Seconds that a store which has answered is waited for.")
    retries: NonNegative = option(8, "Under 8, the most retries in that wait. Over 8, the least.")
    pipe_retries: NonNegative = option(3, "Retries of a pipe in a row, without progress, outside an outage.")

    skips_at_start: Count = option(2_000, "Skipped samples before the first usable one.")
    skips_in_a_row: Count = option(50_000, "Skipped samples in a row after that.")
    shards_in_a_row: Count = option(1_000, "Shards in a row that give no sample.")

    def exceeded(self, name: str, what: str) -> str:
        """Word a refusal so that it names the limit to raise."""
        return f"{what}, past the limit of {getattr(self, name):,.15g}; raise limits.{name} to allow it"
