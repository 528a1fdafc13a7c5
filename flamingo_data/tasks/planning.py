"""A document's example between packing and decoding: its tokens are settled, and its media are still files."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Callable, NamedTuple

from flamingo_data.common.limits import MB
from flamingo_data.common.media_types import IMAGE
from flamingo_data.documents.document import Media
from flamingo_data.media.notes import note
from flamingo_data.task import Planned, Sample

# A clip that is longer, and is a file of its own, is not kept in memory.
_CLIP_BYTES = 2 * MB


class Undecoded(NamedTuple):
    #: What `Draft.outline` gave.
    outline: Any
    media: Sequence[Media]
    #: Kept for a page, which is written anew if an image proves broken.
    page: Sample | None


def planned(outline: Any, cost: tuple[int, ...], media: Sequence[Media], page: Sample | None) -> Planned:
    held_bytes = sum(len(each.data()) if each.kind == IMAGE else _CLIP_BYTES for each in media)
    return Planned(cost, held_bytes, Undecoded(outline, [*map(_detached, media)], page))


def prepared_again(page: Sample, prepare: Callable[[Sample], Any]) -> Any:
    """What `prepare` makes of a page that was planned before. Only what that did not count is counted."""
    again = copy.copy(page)
    again.notes = []
    example = prepare(again)
    for number, what in enumerate((Counter(again.notes) - Counter(page.notes)).elements()):
        note(what, number)
    return example


def _detached(media: Media) -> Media:
    """An image with its own bytes, which keeps no record alive."""
    if media.kind != IMAGE:
        return media
    file = bytes(media.data())
    return replace(media, read=partial(bytes, file), _data=file)
