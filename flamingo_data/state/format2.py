"""Phases and positions as short texts, in formats 2 and 3. Format 3 adds what balanced rows and buckets save.

A state of format 2 has the keys of format 1, and all that is new inside their values. torch.distributed.checkpoint
loads only the keys that a new loader reports, and fails on any that the checkpoint lacks.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import lru_cache
from typing import Any

from flamingo_data.order.blocks import BlockGrid
from flamingo_data.order.counted import CountedGrid, RepeatedGrid
from flamingo_data.order.passes import START, Layer, Order
from flamingo_data.order.shards import ShardGrid
from flamingo_data.order.slices import Grid, ShardSlice
from flamingo_data.state.phases import Phase, SourcePlan

_LONGEST_PLAIN_TEXT = 200
_GRIDS: dict[str, Any] = {"blocks": BlockGrid, "shards": ShardGrid, "counted": CountedGrid, "repeated": RepeatedGrid}


def to_text(value: Any) -> str:
    """JSON; if that is long, zipped and in base64, after a `z`."""
    text = json.dumps(value, separators=(",", ":"))
    return text if len(text) <= _LONGEST_PLAIN_TEXT else "z" + base64.b64encode(zlib.compress(text.encode())).decode()


def from_text(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text[1:])) if text.startswith("z") else text)


@lru_cache(maxsize=8)
def phase_text(phase: Phase) -> str:
    """What is the same on all ranks."""
    return to_text([phase.number, phase.shuffle, *([*map(_plan, plans)] for plans in (phase.sources, phase.set_aside))])


@lru_cache(maxsize=64)
def backlog_text(phase: Phase, lane: int) -> str:
    backlogs = [_columns(plan.order.backlog.get(lane, ())) for plan in (*phase.sources, *phase.set_aside)]
    aside = [[plan.cursors.get(lane, START), plan.held.get(lane, ())] for plan in phase.set_aside]
    return to_text([backlogs, aside]) if any(backlogs) or aside else ""  # By column, slices zip to a few bytes.


def read_phase(text: str, backlogs: Mapping[int, str], blank: Order) -> Phase:
    """`blank` gives the kind of order, and its lanes."""
    number, shuffle, active, set_aside = from_text(text)
    by_lane = {lane: from_text(backlog) for lane, backlog in backlogs.items() if backlog}
    plans = []
    for index, (name, label, catalog, marks, settings, grid, rest, *numbers) in enumerate([*active, *set_aside]):
        order = replace(
            blank,
            grid=_read_grid(grid),
            rest=[Layer(dropped, added and _read_grid(added), renumbering) for dropped, added, renumbering in rest],
            backlog={
                lane: [*map(ShardSlice, *columns[index])] if columns[index] else []
                for lane, (columns, _) in by_lane.items()
            },
            **dict(zip(("first_pass", "first_visit", "backlog_size", "passes_before"), numbers)),
        )
        aside = {lane: own[index - len(active)] for lane, (_, own) in by_lane.items() if index >= len(active)}
        cursors = {lane: cursor for lane, (cursor, _) in aside.items()}
        held = {lane: addresses for lane, (_, addresses) in aside.items()}
        plans.append(SourcePlan(name, label, order, catalog, dict(zip(*marks)), settings, cursors, held))
    return Phase(number, shuffle, plans[: len(active)], plans[len(active) :])


def _columns(parts: Sequence[ShardSlice]) -> list[Any]:
    """The last, of portions, is left out if there are none."""
    return [*zip(*parts)][: None if any(part.portion for part in parts) else -1]


def _plan(plan: SourcePlan) -> list[Any]:
    order, marks = plan.order, [list(plan.marks), list(plan.marks.values())]
    rest = [[dropped, added and _grid(added), renumbering] for dropped, added, renumbering in order.rest]
    numbers = order.first_pass, order.first_visit, order.backlog_size, order.passes_before
    return [plan.name, plan.label, plan.catalog, marks, plan.settings, _grid(order.grid), rest, *numbers]


def _grid(grid: Any) -> list[Any]:
    return [next(name for name, kind in _GRIDS.items() if kind is type(grid)), *astuple(grid)]


def _read_grid(values: Sequence[Any]) -> Grid:
    kind, *fields = values
    return _GRIDS[kind](*fields)
