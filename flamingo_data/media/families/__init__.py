"""The geometry of the vision-language models whose processors run fused: one small class for each family."""

from __future__ import annotations

from typing import Any

from flamingo_data.media.families.family import Family, Rendered
from flamingo_data.media.families.patches import Patches
from flamingo_data.media.families.tiles import AnyResolution, SplitImages
from flamingo_data.media.families.whole import WholeImages

__all__ = ["Family", "Rendered", "claimed_family"]

# By the exact class, since a subclass may do anything.
_FAMILIES: dict[str, type[Family]] = {
    "LlavaProcessor": WholeImages,
    "Gemma3Processor": WholeImages,
    "LlavaOnevisionProcessor": AnyResolution,
    "Idefics3Processor": SplitImages,
    "SmolVLMProcessor": SplitImages,
    "Qwen2VLProcessor": Patches,
    "Qwen2_5_VLProcessor": Patches,
    "Qwen3VLProcessor": Patches,
}


def claimed_family(processor: Any) -> Family | None:
    """The family that `processor`'s class and settings suggest, or None.

    The caller still has to check that both give the same batch.
    """
    try:
        return _FAMILIES[type(processor).__name__](processor)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
