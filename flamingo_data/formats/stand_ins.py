"""Stand-ins, with which every rank calls the vision tower as often as the others.

A stand-in is the smallest image or video, with its tokens. It lies in the padding of a batch that has none of its kind,
so no real token sees it and it has no label. The tower gets a gradient of zero from it, where it would have got none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

# Rows that must grow do so in steps, which keeps their shapes few and friendly to kernels.
_GROWTH = 64


class StandInPlace(NamedTuple):
    row: int
    start: int
    #: Of every row of the batch.
    row_length: int


def find_place(lengths: Sequence[int], tokens: int, row_length: int | None = None) -> StandInPlace:
    """Where `tokens` go: after the shortest of the rows of these `lengths`, which are padded to `row_length` if set.

    Room is never set aside beforehand, since that would change which samples share a row.
    """
    start = min(lengths)
    if row_length is None:
        return StandInPlace(lengths.index(start), start, max(*lengths, start + tokens))
    lacking = max(0, start + tokens - row_length)
    return StandInPlace(lengths.index(start), start, row_length + -(-lacking // _GROWTH) * _GROWTH)
