"""A source's `members`, which gives the suffixes that the task asks for, from the first field that has a value."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from flamingo_data.common.media_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES, kind_of_suffix
from flamingo_data.curation.fields import Draw, Field, SampleFields, as_member
from flamingo_data.errors import BadSample
from flamingo_data.sources.rows.cells import as_texts, is_blank
from flamingo_data.sources.rows.values import JsonValue

# A task that renames another kind of member, such as `nii.gz`, may unpack it itself.
_NEVER_WANTED_PACKED = ("txt", "json", "jpg", "png")
_MEDIA = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)


def rename(
    aliases: Mapping[str, Sequence[Field]], weights: Mapping[str, Sequence[float]], sample: SampleFields
) -> None:
    """The fields of a suffix that has `weights` are tried in a drawn order."""
    changes = {}
    for suffix, fields in aliases.items():
        if is_drawn := suffix in weights:
            fields = _drawn_order(dict(zip(fields, weights[suffix])), suffix, sample.draw)
        changes[suffix] = _first(suffix, fields, sample, is_drawn)
    sample.members = sample.members.changed(changes)


def _drawn_order(weights: Mapping[Field, float], suffix: str, draw: Draw | None) -> list[Field]:
    """A race of exponential times, so that among any of the fields each is first in proportion to its weight.

    Those of weight 0 come last. Without a draw, the heaviest is first.
    """

    def time(field: Field) -> float:
        luck = -math.log1p(-draw(f"members/{suffix}/{field}")) if draw else 1
        return luck / weights[field] if weights[field] else math.inf

    return sorted(weights, key=time)


def _first(suffix: str, fields: Sequence[Field], sample: SampleFields, needs_text: bool) -> Any:
    """With `needs_text`, a whole member that is blank is passed over too."""
    stored = sample.members.stored
    for each in fields:
        if not each.path and each.member in stored:
            is_unpacked = each.member.endswith(".gz") and suffix.endswith(_NEVER_WANTED_PACKED)
            member = each.member[:-3] if is_unpacked else each.member
            if not suffix.endswith("txt"):
                return stored[member]  # It stays unread.
            if isinstance(stored[member], JsonValue) or member.endswith("json"):
                value = sample.json(member)
            elif needs_text:
                value = sample.get(Field(member))
            elif not (_has_media(sample) and as_texts(value := sample.get(Field(member))) is not None):
                return stored[member]
        else:
            value = sample.get(each)
        if suffix.endswith("txt"):
            value = _one_text(each, value, sample)
        if not is_blank(value):
            if suffix in _MEDIA and isinstance(value, str) and value in stored:  # A row names its files so.
                return stored[value]
            return as_member(value)
    return None


def _one_text(named: Field, value: Any, sample: SampleFields) -> Any:
    """One caption, if the value lists several. Text that spells a list counts as one only beside an image or video."""
    if not isinstance(value, (list, dict)) and not (isinstance(value, str) and _has_media(sample)):
        return value
    if (texts := as_texts(value)) is not None:
        return texts[int(sample.draw("caption") * len(texts)) if sample.draw else 0] if texts else None
    if not isinstance(value, str):
        raise BadSample(f"wrong_type:{named}", f"it is {value!r:.60}, not text or a list of texts; name a part of it")
    return value


def _has_media(sample: SampleFields) -> bool:
    return any(map(kind_of_suffix, sample.members))
