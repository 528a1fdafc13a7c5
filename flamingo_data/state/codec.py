"""Progress as versioned plain data.

Everything that differs between ranks is stored under the number of its lane. So states can be merged, and a
checkpoint library that keeps one value for each key across ranks loses nothing.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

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

FORMAT = 3
State = Mapping[str, Any]

_POSITIONS = ("lanes", "epoch_start")


class _Header(NamedTuple):
    """What all ranks share in formats 2 and 3. It is stored as a list under the key `plan`."""

    order_epoch: int
    step: int
    epoch_start_step: int
    inherits: int
    #: Empty before the run's first batch.
    phase: str
    #: Of the fingerprint's keys, to notice when a checkpoint library has dropped some.
    keys_digest: str
    #: Whether documents are split; None in older states. The fingerprint cannot gain a field that those lack.
    splits: int | None = None
    #: Whether rows or buckets are balanced; None without either. Format 2 lacks it, and balances nothing.
    balances: int | None = 0


class Grouping(NamedTuple):
    """How a run groups its examples, beyond what its fingerprint says."""

    splits: bool = False
    #: None if it has neither packing nor buckets.
    balances: bool | None = None


def encode(
    progress: Progress, phase: Phase | None, layout: Layout, fingerprint: State, length: int | None, grouping: Grouping
) -> dict[str, Any]:
    """This rank's state in the current format. `phase` is None before the first batch, and `length` is an epoch's."""
    now, start = progress.position, progress.start
    text = phase_text(phase) if phase else ""
    flags = (None if flag is None else int(flag) for flag in grouping)
    header = _Header(now.order_epoch, now.step, start.step, int(now.inherits), text, _sum(fingerprint), *flags)
    return {
        "format": FORMAT,
        "epoch": progress.epoch,
        "epoch_length": progress.done if progress.finished else length,
        "batches_done": progress.done,
        "global_batch": layout.global_batch,
        "num_lanes": layout.lanes,
        "fingerprint": dict(fingerprint),
        "plan": list(header),
        "lanes": {str(n): [to_text(now.of(n)), backlog_text(phase, n) if phase else ""] for n in layout.own_lanes},
        "epoch_start": {str(n): [to_text(start.of(n))] for n in layout.own_lanes},
    }


def phase_of_whole_shards(fingerprint: State, lanes: int, planner: Planner) -> Phase:
    """The first phase of a run with `shuffle: shards`, made from its fingerprint alone, without asking a store."""
    settings, sources = split_fingerprint(fingerprint)
    plans, window = [], (settings["window_samples"], settings["window_bytes"], len(sources))
    for index, fields in enumerate(sources):
        amount, _, rows_per_shard = fields["shards"].partition(":")[0].partition("/")
        grid = planner.whole_shards(-(-int(amount) // int(rows_per_shard or 1)), lanes, *window)
        plans.append(SourcePlan(None, str(index), planner.order(lanes, grid)))
    return Phase(0, "shards", plans)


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
        if all("details" in state for state in states):  # A state of format 1 may hold format 2's fields there.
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
        self.lanes, self._header = count(self.first["num_lanes"]), _header_of(self.first)
        self.settings, self.sources = split_fingerprint(self.first["fingerprint"])

    @property
    def is_whole(self) -> bool:
        """False if a checkpoint library has left out the fields of the fingerprint that this loader lacks."""
        return not self._header or self._header.keys_digest == _sum(self.first["fingerprint"])

    @property
    def splits(self) -> bool | None:
        """Whether the run split documents; None in a state that did not record it."""
        return bool(self._header.splits) if self._header and self._header.splits is not None else None

    def phase(self, lanes: Iterable[int]) -> Phase | None:
        """The saved phase with these lanes' backlogs, or None if the run had not begun."""
        if not self._header:
            return self.phase_of_whole_shards()
        if not (text := self._header.phase):
            return None
        backlogs = {}
        for lane in lanes:
            _, backlogs[lane], *_ = self.by_lane[lane]["lanes"][str(lane)]
        return read_phase(text, backlogs, self._planner.order(self.lanes, self._planner.whole_shards(1, 1, 1, 1)))

    def positions(self, lanes: Sequence[int], phase: Phase | None, fields: int = 2) -> list[Position]:
        """The position of these lanes and, unless `fields` is 1, their position at the epoch's start."""
        own = self.by_lane[lanes[0]]
        saved = [{lane: self.by_lane[lane][field][str(lane)] for lane in lanes} for field in _POSITIONS[:fields]]
        if header := _header_of(own):
            order_epoch, inherits = count(header.order_epoch), bool(count(header.inherits))
            by_lane = ({lane: _parts(text) for lane, (text, *_) in each.items()} for each in saved)
            steps = count(header.step), count(header.epoch_start_step)
            return [Position(order_epoch, parts, step, inherits) for parts, step in zip(by_lane, steps)]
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
        """The phase for a state that records none: one of format 1, or of a run that had not begun."""
        return phase_of_whole_shards(self.first["fingerprint"], self.lanes, self._planner)


@contextmanager
def reading_a_state() -> Iterator[None]:
    """Turn the errors that malformed data causes into a `StateError`."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError, zlib.error) as error:
        if isinstance(error, FlamingoDataError):
            raise
        raise StateError(f"The saved state is damaged ({type(error).__name__}: {error}). Use another.") from None


def was_balanced(state: State) -> bool | None:
    """None if the run is known to have had neither packing nor buckets."""
    header = _header_of(state)
    return None if header and header.balances is None else bool(header and header.balances)


def count(value: Any) -> int:
    """`value` as a non-negative integer, or raise `ValueError`."""
    if isinstance(value, (bool, str)) or int(value) != value or value < 0:
        raise ValueError(f"{value!r} is no count")
    return int(value)


def _header_of(state: State) -> _Header | None:
    """None in format 1, which has a number there."""
    return _Header(*state["plan"]) if isinstance(state["plan"], (list, tuple)) else None


def _parts(text: str) -> dict[str, Any]:
    parts = dict(from_text(text))
    for cursor in parts.get("read", ()):
        if len([*map(count, cursor)]) % 4 != 1:
            raise ValueError(f"{cursor!r} is no cursor")
    if "balance" in parts:
        _, lengths, columns = parts["balance"]
        if sum(map(count, lengths)) > len(parts["held"]) or any(len(each) != len(parts["held"]) for each in columns):
            raise ValueError("its rows do not match the examples that it holds")
    return parts


def _sum(fingerprint: State) -> str:
    return digest(sorted(fingerprint))[:8]
