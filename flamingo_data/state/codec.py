"""Progress as versioned plain data.

Everything that differs between ranks is stored under the number of its lane. So states can be merged, and a
checkpoint library that keeps one value for each key across ranks loses nothing.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from flamingo_data.common import checks
from flamingo_data.common.digests import digest
from flamingo_data.errors import FlamingoDataError, StateError
from flamingo_data.order.layout import Layout
from flamingo_data.state import format1
from flamingo_data.state.epochs import Progress
from flamingo_data.state.fingerprint import split_fingerprint
from flamingo_data.state.format2 import backlog_text, from_text, phase_text, read_phase, to_text
from flamingo_data.state.phases import Phase, SourcePlan
from flamingo_data.state.planner import Planner
from flamingo_data.state.positions import Position

FORMAT = 2
State = Mapping[str, Any]

_POSITIONS = ("lanes", "epoch_start")


def encode(
    progress: Progress,
    phase: Phase | None,
    layout: Layout,
    fingerprint: State,
    length: int | None,
    shuffle: str,
    splits: bool,
) -> dict[str, Any]:
    """A run in the order of format 1 is saved in that format until it is changed, with the rest under `details`."""
    now, start = progress.position, progress.start
    shared = {
        "epoch": progress.epoch,
        "epoch_length": progress.done if progress.finished else length,
        "batches_done": progress.done,
        "global_batch": layout.global_batch,
        "num_lanes": layout.lanes,
        "fingerprint": dict(fingerprint),
    }
    texts = {
        "plan": [
            now.order_epoch,
            now.step,
            start.step,
            int(now.inherits),
            phase_text(phase) if phase else "",
            _sum(fingerprint),
            int(splits),  # Not in the fingerprint, whose keys and values a stored state has to match.
        ],
        "lanes": {str(n): [to_text(now.of(n)), backlog_text(phase, n) if phase else ""] for n in layout.own_lanes},
        "epoch_start": {str(n): [to_text(start.of(n))] for n in layout.own_lanes},
    }
    parts = {name for position in now.lanes.values() for name in position}
    is_new = shuffle == "blocks" or fingerprint["epoch_mode"] == "pass" or not parts <= format1.PARTS
    if is_new or (phase and phase.number):
        return {"format": FORMAT, **shared, **texts}
    sources = len(split_fingerprint(fingerprint)[1])
    numbers = {
        field: {str(n): format1.to_numbers(position.of(n), n, layout.lanes, sources) for n in layout.own_lanes}
        for field, position in zip(_POSITIONS, (now, start))
    }
    details = {} if now.is_fresh else {"details": to_text(texts)}
    return {"format": 1, **shared, "plan": now.order_epoch, **numbers, **details}


class SavedRun:
    """This rank's state, or all ranks' states, in any format. A lane is read only when it is asked for."""

    def __init__(self, given: State | Sequence[State], planner: Planner) -> None:
        states, self._planner = checks.as_list(given), planner
        if not states or not all(isinstance(state, Mapping) and "format" in state for state in states):
            raise StateError(
                "This is no loader state. Pass what state_dict() returned, or a list of all ranks' states."
            )
        if (newest := max(count(state["format"]) for state in states)) > FORMAT:
            raise StateError(f"The state has format {newest}, from a later release. Upgrade flamingo_data.")
        if all("details" in state for state in states):
            states = [{**state, **from_text(state["details"])} for state in states]
        self.first: State = states[0]
        for name in ("fingerprint", *(() if planner.evaluates else ("epoch", "batches_done", "plan", "num_lanes"))):
            if other := next((state for state in states if state[name] != self.first[name]), None):
                values = "" if isinstance(other[name], (list, Mapping)) else f" ({self.first[name]} and {other[name]})"
                raise StateError(
                    f"Cannot resume: the ranks' states disagree on {name}{values}. "
                    "Save all ranks' states of one run at the same step."
                )
        self.by_lane: dict[int, State] = {int(lane): state for state in states for lane in state["lanes"]}
        self.lanes, self.is_detailed = count(self.first["num_lanes"]), isinstance(self.first["plan"], (list, tuple))
        self.settings, self.sources = split_fingerprint(self.first["fingerprint"])

    @property
    def is_whole(self) -> bool:
        """False if a checkpoint library has left out the fields of the fingerprint that this loader lacks."""
        return not self.is_detailed or self.first["plan"][5] == _sum(self.first["fingerprint"])

    @property
    def splits(self) -> bool | None:
        """Whether the run split documents; None in a state that did not record it."""
        return bool(self.first["plan"][6]) if self.is_detailed and len(self.first["plan"]) > 6 else None

    def phase(self, lanes: Iterable[int]) -> Phase | None:
        """None if the run had not begun."""
        if not self.is_detailed:
            return self.phase_of_whole_shards()
        if not (text := self.first["plan"][4]):
            return None
        backlogs = {lane: self.by_lane[lane]["lanes"][str(lane)][1] for lane in lanes}
        return read_phase(text, backlogs, self._planner.order(self.lanes, self._planner.whole_shards(1, 1, 1, 1)))

    def positions(self, lanes: Sequence[int], phase: Phase | None, fields: int = 2) -> list[Position]:
        """Where the lanes stand, and where they stood at the epoch's start."""
        own = self.by_lane[lanes[0]]
        saved = [{lane: self.by_lane[lane][field][str(lane)] for lane in lanes} for field in _POSITIONS[:fields]]
        if self.is_detailed:
            plan, *steps, inherits = map(count, own["plan"][:4])
            by_lane = ({lane: _parts(texts[0]) for lane, texts in each.items()} for each in saved)
            return [Position(plan, parts, step, bool(inherits)) for parts, step in zip(by_lane, steps)]
        assert phase
        began = Position.fresh(count(own["plan"]), count(own["epoch"]) * (own["epoch_length"] or 0))
        orders, packs = phase.orders(self.settings["seed"], began), bool(self.settings["packing"])
        return [
            began._replace(
                lanes={n: format1.from_numbers([*map(count, row)], n, orders, packs) for n, row in each.items()},
                step=began.step + done,
            )
            for each, done in zip(saved, (count(own["batches_done"]), 0))
        ]

    def phase_of_whole_shards(self) -> Phase:
        """From the fingerprint, which is all that format 1 and a run that has not begun record of the shards."""
        plans, window = [], (self.settings["window_samples"], self.settings["window_bytes"], len(self.sources))
        for index, fields in enumerate(self.sources):
            amount, _, rows_per_shard = fields["shards"].partition(":")[0].partition("/")
            grid = self._planner.whole_shards(-(-int(amount) // int(rows_per_shard or 1)), self.lanes, *window)
            plans.append(SourcePlan(None, str(index), self._planner.order(self.lanes, grid)))
        return Phase(0, "shards", plans)


@contextmanager
def reading_a_state() -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError, zlib.error) as error:
        if isinstance(error, FlamingoDataError):
            raise
        raise StateError(f"The saved state is damaged ({type(error).__name__}: {error}). Use another.") from None


def count(value: Any) -> int:
    if isinstance(value, (bool, str)) or int(value) != value or value < 0:
        raise ValueError(f"{value!r} is no count")
    return int(value)


def _parts(text: str) -> dict[str, Any]:
    parts = dict(from_text(text))
    for cursor in parts.get("read", ()):
        if len([*map(count, cursor)]) % 4 != 1:
            raise ValueError(f"{cursor!r} is no cursor")
    return parts


def _sum(fingerprint: State) -> str:
    return digest(sorted(fingerprint))[:8]
