"""ms-swift's `objects`, whose names and boxes stand for `<ref-object>` and `<bbox>` in the text."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from flamingo_data.common.media_types import IMAGE
from flamingo_data.documents.document import Media, Turn
from flamingo_data.documents.record import JsonFields, unpacked
from flamingo_data.errors import BadSample

_PLACEHOLDER = re.compile(r"<(ref)-object>|<(bbox)>")
_SCALE = 1000


def with_objects(turns: list[Turn], fields: JsonFields) -> list[Turn]:
    """Boxes are written as `[x1, y1, x2, y2]`, in thousandths of the image's width and height."""
    texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
    if not (fields.peek("objects") and any(map(_PLACEHOLDER.search, texts))):
        return turns
    objects = unpacked(fields.take("objects"))
    images = [media for turn in turns for media in turn.media if media.kind == IMAGE]
    try:
        fillings = {"ref": iter(objects.get("ref") or ()), "bbox": _boxes(objects, images)}

        def filled(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: next(fillings[match[1] or match[2]]), text)

        return [turn._replace(parts=[filled(p) if isinstance(p, str) else p for p in turn.parts]) for turn in turns]
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError, OverflowError):
        detail = f"'objects' needs a 'ref' for each <ref-object> and a 'bbox' for each <bbox>: {reprlib.repr(objects)}"
        raise BadSample("malformed_conversation", detail) from None


def _boxes(objects: dict[str, Any], images: Sequence[Media]) -> Iterator[str]:
    boxes = objects.get("bbox") or ()
    for box, image in zip(boxes, objects.get("image_id") or [0] * len(boxes)):
        unit = objects.get("bbox_type") or "real"
        height, width = images[image].size() if unit == "real" else {"norm1": (1, 1), "norm1000": (1000, 1000)}[unit]
        if len(box) not in (2, 4):
            raise ValueError
        yield str([round(value / side * _SCALE) for value, side in zip(box, (width, height) * 2)])
