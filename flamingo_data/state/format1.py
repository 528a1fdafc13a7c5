"""Reads a lane's position from state format 1, which is no longer written.

It is one list: `[turn, taken, unfinished, *cursors, *addresses]`. Each source has a cursor of three numbers (visit,
offset, samples taken), and each sample that waits in a bucket has an address of three (source, visit, offset).
"""

from __future__ import annotations

from collections.abc import Sequence

from flamingo_data.order.passes import Order
from flamingo_data.state.positions import LanePosition


def from_numbers(numbers: Sequence[int], lane: int, orders: Sequence[Order], packs: bool) -> LanePosition:
    lanes = orders[0].lanes
    if numbers == [0, 0, 0, *[lane, 0, 0] * len(orders)]:  # The lane is at its start.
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
