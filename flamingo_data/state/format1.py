"""A lane's position in state format 1: `[turn, taken, unfinished, *cursors, *addresses]`, the last two as triples."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from flamingo_data.order.passes import START, Order
from flamingo_data.state.positions import LanePosition

#: What a position may hold if these numbers are to be enough for an exact resume.
PARTS = frozenset(["read", "mix", "pack", "packed_at", "reached", "batches", "bucket", "grouped_for", "held"])


def to_numbers(position: LanePosition, lane: int, lanes: int, sources: int) -> list[int]:
    triples = []
    for cursor in position.get("read", [START] * sources):
        index, offset, taken = cursor[1:4] or (cursor[0], 0, 0)
        triples.append((lane + index * lanes, offset, taken))
    waiting = [address[:3] for address in position["held"]] if "bucket" in position else []
    taken = position.get("pack") or position.get("batches", 0)
    return [position.get("mix", 0), taken, position.get("bucket", 0), *chain(*triples, *waiting)]


def from_numbers(numbers: Sequence[int], lane: int, orders: Sequence[Order], packs: bool) -> LanePosition:
    lanes = orders[0].lanes
    if numbers == to_numbers({}, lane, lanes, len(orders)):
        return {}
    turn, taken, unfinished, *rest = numbers
    triples = [(rest[start], rest[start + 1], rest[start + 2]) for start in range(0, len(rest), 3)]
    cursors = []
    for visit, offset, used in (triples[source] for source in range(len(orders))):
        index = visit // lanes
        cursors.append((index + 1, index, offset, used, 0) if offset or used else (index,))
    if packs:
        return {"read": cursors, "mix": turn, "pack": taken}
    held = []
    for source, visit, offset in triples[len(orders) :]:
        if not (part := orders[source].slice_at(visit % lanes, visit // lanes)):
            raise ValueError("it points past the end of the data")
        held.append((source, visit, offset, part.shard, 0))
    return {"read": cursors, "mix": turn, "batches": taken, "bucket": unfinished, "held": held}
