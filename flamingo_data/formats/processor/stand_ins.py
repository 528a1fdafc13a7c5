"""The smallest image and the smallest video that a processor can make."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.errors import ConfigError
from flamingo_data.formats.processor.calls import is_per_token
from flamingo_data.formats.processor.writer import ModelExample
from flamingo_data.media.families import Family
from flamingo_data.text.labels import IGNORED

_SIDE, _STRIP_HEIGHT = 64, 8
_PIXEL_FIELDS = {IMAGE: "pixel_values", VIDEO: "pixel_values_videos"}


def make_stand_ins(
    processor: Any, markers: Mapping[str, str], family: Family | None, kinds: Collection[str]
) -> dict[str, ModelExample]:
    """By kind. Where a video's frames are written as images, the model makes one call for both, and one serves."""
    stand_ins = {IMAGE: _smallest(processor, IMAGE, markers[IMAGE], family)}
    if VIDEO in kinds and VIDEO in markers:
        video = _smallest(processor, VIDEO, markers[VIDEO], family)
        if processor.tokenizer.convert_tokens_to_ids(str(processor.image_token)) in video.ids:
            return stand_ins
        stand_ins[VIDEO] = video
    return {kind: example for kind, example in stand_ins.items() if kind in kinds}


def kinds_in(examples: Iterable[ModelExample]) -> set[str]:
    """As the model tells them apart: by the field that holds their pixels."""
    kinds = set()
    for example in examples:
        kinds.update([IMAGE] if example.rendered else [])
        kinds.update(kind for kind, name in _PIXEL_FIELDS.items() for fields in example.fields if name in fields)
    return kinds


def _smallest(processor: Any, kind: str, marker: str, family: Family | None) -> ModelExample:
    try:
        result = processor(text=[marker], add_special_tokens=False, return_tensors="pt", **_inputs(processor, kind))
    except Exception as error:  # Processors are many, and their settings more.
        raise ConfigError(
            f"{type(processor).__name__} fails on the small {kind} that stands in for a rank without one: "
            f"{type(error).__name__}: {error}. If the data has no {kind}, leave that kind out of stand_ins."
        ) from error
    ids = result["input_ids"][0].numpy()
    fields = {name: np.asarray(value) for name, value in result.items() if not is_per_token(name)}
    rendered = family.adopt(fields) if family else None
    return ModelExample(
        ids, np.full_like(ids, IGNORED), [], 0, [rendered] if rendered else [], [] if rendered else [fields]
    )


def _inputs(processor: Any, kind: str) -> dict[str, Any]:
    """Processors enlarge a small image, or cut it into tiles, unless they are told not to."""
    settings = processor.image_processor if kind == IMAGE else processor.video_processor
    frames = getattr(settings, "temporal_patch_size", None)
    merge = getattr(settings, "merge_size" if frames else "pooling_kernel_size", None)
    side, options = (settings.patch_size * merge, {"do_resize": False}) if merge else (_SIDE, {})
    # LLaVA-NeXT and OneVision have no tokens for the margins that make a strip square.
    height = _STRIP_HEIGHT if getattr(settings, "image_grid_pinpoints", None) else side
    # White, since Idefics3 takes a tile of zeros for padding.
    pixels = np.full((height, side, 3), 255, np.uint8)
    if kind == IMAGE:
        options.update({"do_image_splitting": False} if getattr(settings, "do_image_splitting", None) else {})
        return {"images": [[Image.fromarray(pixels)]], **options}
    from transformers.video_utils import VideoMetadata

    count = frames or 1
    metadata = VideoMetadata(total_num_frames=count, fps=1.0, duration=count, frames_indices=[*range(count)])
    options["do_sample_frames"] = False
    return {"videos": [[np.stack([pixels] * count)]], "video_metadata": [[metadata]], **options}
