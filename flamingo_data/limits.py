"""Bounds on input and on patience. Users change them with `limits={...}`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from flamingo_data import checks

MB = 1 << 20


@dataclass(frozen=True)
class Limits:
    shards: int = 2_000_000
    member_bytes: int = 1024 * MB
    header_bytes: int = 1 * MB
    text_bytes: int = 32 * MB
    json_depth: int = 200
    matrix_cells: int = 2_000_000
    pixels: int = 150_000_000
    aspect_ratio: float = 500
    frame_pixels: int = 36_000_000
    clip_frames: int = 1_000_000

    stall_seconds: float = 60
    retries: int = 8
    pipe_retries: int = 3

    skips_at_start: int = 2_000
    skips_in_a_row: int = 50_000
    shards_in_a_row: int = 1_000

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = f"limits.{field.name}", getattr(self, field.name)
            if field.type == "float":
                checks.positive(name, value)
            else:
                least = 0 if field.name.endswith("retries") else 1
                object.__setattr__(self, field.name, checks.whole_number(name, value, least))

    @classmethod
    def of(cls, value: Any) -> Limits:
        return value if isinstance(value, cls) else checks.call_with_options("limits", cls, value or {})

    def exceeded(self, name: str, what: str) -> str:
        """Word a refusal so that it names the limit to raise."""
        return f"{what}, past the limit of {getattr(self, name):,}; raise limits.{name} to allow it"
