"""Finds the images of a sample that may have several."""

from __future__ import annotations

import re

from flamingo_data.media.formats import IMAGE_SUFFIXES
from flamingo_data.task import Sample

_NUMBERED = re.compile(rf"([0-9]{{1,9}})\.(?:{'|'.join(IMAGE_SUFFIXES)})")


def image_suffixes(sample: Sample) -> list[str]:
    """Those of `KEY.0.jpg`, `KEY.1.png`, ... by number; without any, that of a plain `KEY.jpg`."""
    numbered = sorted((int(match[1]), suffix) for suffix in sample if (match := _NUMBERED.fullmatch(suffix)))
    return [suffix for _, suffix in numbered] or [suffix for suffix in IMAGE_SUFFIXES if suffix in sample][:1]
