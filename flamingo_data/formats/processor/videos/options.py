"""The task's option `video`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Optional

from pydantic import model_validator

from flamingo_data.common.checks import Count, Flag, Model, Positive, option


class VideoOptions(Model):
    """By default, a clip gets the frames that the processor would take."""

    fps: Optional[Positive] = option(None, "Frames for each second of a clip.")
    min_frames: Optional[Count] = option(None, "The fewest frames, if the clip has so many.")
    max_frames: Optional[Count] = option(None, "The most frames.")
    frames: Optional[Count] = option(None, "A fixed number, evenly spaced, in place of those three.")
    max_side: Optional[Count] = option(None, "Frames are shrunk to this long side before the processor sees them.")
    shrink_to_fit: Flag = option(True, "Whether a chat that is too long gets smaller frames, and then fewer.")
    tokens_per_second: Optional[Count] = option(None, "To pack for Qwen2.5-VL; by default from the model's config.")

    @model_validator(mode="after")
    def _is_one_rule(self) -> VideoOptions:
        if self.frames and self.follows_length:
            raise ValueError("has 'frames', which fixes the count. Leave it out, or fps, min_frames and max_frames.")
        if self.min_frames and self.max_frames and self.min_frames > self.max_frames:
            raise ValueError(f"has min_frames {self.min_frames}, which is over its max_frames {self.max_frames}.")
        return self

    @property
    def follows_length(self) -> bool:
        return bool(self.fps or self.min_frames or self.max_frames)


def stated_tokens_per_second(processor: Any) -> int | None:
    """From the config in the folder that the processor came from, or beside it in the hub's cache."""
    from transformers import AutoConfig

    with suppress(OSError, ValueError, AttributeError):
        if (name := processor.tokenizer.name_or_path) and "second_per_grid_ts" in processor.model_input_names:
            config = AutoConfig.from_pretrained(name, local_files_only=True, trust_remote_code=False)
            return config.vision_config.tokens_per_second
    return None
