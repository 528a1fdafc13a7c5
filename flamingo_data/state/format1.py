"""A lane's position in state format 1: `[turn, taken, unfinished, *cursors, *addresses]`, the last two as triples."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from flamingo_data.state.positions import START, LanePosition

_KNOWN_PARTS = ("read", "mix", "pack", "batches", "bucket")


def other_parts(position: LanePosition) -> LanePosition:
    """Those that the numbers have no place for."""
    return {name: part for name, part in position.items() if name not in _KNOWN_PARTS}


def to_numbers(position: LanePosition, lane: int, lanes: int, sources: int) -> list[int]:
    triples = []
    for cursor in position.get("read", [START] * sources):
        index, offset, taken = cursor[1:] or (cursor[0], 0, 0)
        triples.append((lane + index * lanes, offset, taken))
    unfinished, finished = position.get("bucket", ((), ()))
    taken = position.get("pack") or position.get("batches", 0)
    return [position.get("mix", 0), taken, len(unfinished), *chain(*triples, *unfinished, *finished)]


def from_numbers(numbers: Sequence[int], lane: int, lanes: int, sources: int) -> LanePosition:
    if numbers == to_numbers({}, lane, lanes, sources):
        return {}
    turn, taken, unfinished, *rest = numbers
    triples = [(rest[start], rest[start + 1], rest[start + 2]) for start in range(0, len(rest), 3)]
    cursors = []
    for visit, offset, used in (triples[source] for source in range(sources)):
        index = visit // lanes
        cursors.append((index + 1, index, offset, used) if offset or used else (index,))
    waiting = triples[sources : sources + unfinished], triples[sources + unfinished :]
    return {"read": cursors, "mix": turn, "pack": taken, "batches": taken, "bucket": waiting}
