"""Progress as versioned plain data.

Everything that differs between ranks is stored under the number of its lane. So states can be merged, and a
checkpoint library that keeps one value for each key across ranks loses nothing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import StateError
from flamingo_data.order.layout import Layout, divisors, listed
from flamingo_data.state.epochs import Progress
from flamingo_data.state.format1 import from_numbers, other_parts, to_numbers
from flamingo_data.state.positions import Position

FORMAT = 1
State = Mapping[str, Any]

_SAME_ON_ALL_RANKS = ("epoch", "batches_done", "plan", "num_lanes")


class StateCodec:
    def __init__(self, fingerprint: State, sources: int, epoch_length: int | None, chosen_lanes: int | None) -> None:
        self._fingerprint, self._sources = fingerprint, sources
        self._epoch_length, self._chosen_lanes = epoch_length, chosen_lanes

    def encode(self, progress: Progress, layout: Layout) -> dict[str, Any]:
        def by_lane(position: Position) -> dict[str, list[int]]:
            return {str(n): to_numbers(position.of(n), n, layout.lanes, self._sources) for n in layout.own_lanes}

        def others(position: Position) -> dict[str, Any]:
            return {str(lane): rest for lane, parts in position.lanes.items() if (rest := other_parts(parts))}

        stages = {"lanes": others(progress.position), "epoch_start": others(progress.start)}
        return {
            "format": FORMAT,
            "epoch": progress.epoch,
            "epoch_length": progress.done if progress.finished else self._epoch_length,
            "batches_done": progress.done,
            "global_batch": layout.global_batch,
            "plan": progress.position.plan,
            "num_lanes": layout.lanes,
            "lanes": by_lane(progress.position),
            "epoch_start": by_lane(progress.start),
            "fingerprint": dict(self._fingerprint),
            **({"stages": stages} if any(stages.values()) else {}),
        }

    def decode(self, given: State | Sequence[State], layout: Layout) -> tuple[Progress, Layout]:
        """Read this rank's state, or all ranks' states. The layout takes on the saved number of lanes."""
        states = checks.as_list(given)
        if not states or not all(isinstance(state, Mapping) and "format" in state for state in states):
            raise StateError(
                "This is no loader state. Pass what state_dict() returned, or a list of all ranks' states."
            )
        try:
            return self._decode(states, layout)
        except StateError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise StateError(f"The saved state is damaged ({type(error).__name__}: {error}). Use another.") from None

    def _decode(self, states: list[Any], layout: Layout) -> tuple[Progress, Layout]:
        for state in states:
            self._check(state, states[0])
        layout = self._fitted(layout, _count(states[0]["num_lanes"]))
        by_lane = {int(lane): state for state in states for lane in state["lanes"]}
        if missing := [lane for lane in layout.own_lanes if lane not in by_lane]:
            raise StateError(
                f"Cannot resume: rank {layout.rank} of {layout.world_size} needs lanes {listed(missing[:8])}, which "
                "this state lacks. Give each rank its own state or, on another world size, the list of all ranks' "
                f"states from gather_states(). With torch.distributed.checkpoint, set lanes to {layout.lanes}."
            )

        def position(field: str) -> Position:
            saved = {lane: [*map(_count, by_lane[lane][field][str(lane)])] for lane in layout.own_lanes}
            parts = {lane: from_numbers(saved[lane], lane, layout.lanes, self._sources) for lane in saved}
            rest = {lane: by_lane[lane].get("stages", {}).get(field, {}).get(str(lane), {}) for lane in saved}
            return Position(_count(own["plan"]), {lane: {**parts[lane], **rest[lane]} for lane in saved})

        own, length = by_lane[layout.rank], self._epoch_length
        done = _count(own["batches_done"])
        finished = done == own["epoch_length"]
        if length is not None:
            done = done * _count(own["global_batch"]) // layout.global_batch
            finished = finished or done >= length
        return Progress(_count(own["epoch"]), done, finished, position("lanes"), position("epoch_start")), layout

    def _check(self, state: State, first: State) -> None:
        if _count(state["format"]) > FORMAT:
            raise StateError(f"The state has format {state['format']}, from a later release. Upgrade flamingo_data.")
        # A field that only this release records cannot be held against an older state.
        for name, saved in state["fingerprint"].items():
            if saved != (now := self._fingerprint.get(name)):
                what = "the list of shard names differs (count:hash)" if name.endswith("shards") else "it differs"
                raise StateError(
                    f"Cannot resume: {name} fixes the order of samples, and {what}: the state has {saved!r}, this "
                    f"loader has {now!r}. Go back to the saved setting, or start without the state."
                )
        for name in _SAME_ON_ALL_RANKS if self._epoch_length else ():
            if state[name] != first[name]:
                raise StateError(
                    f"Cannot resume: the ranks' states disagree on {name} ({first[name]} and {state[name]}). "
                    "Save all ranks' states at the same step."
                )

    def _fitted(self, layout: Layout, lanes: int) -> Layout:
        if lanes == layout.lanes:
            return layout
        if self._chosen_lanes or not self._epoch_length:
            raise StateError(
                f"Cannot resume: the state has lanes={lanes}, this loader has lanes={layout.lanes}. "
                + ("Leave lanes unset." if self._epoch_length else "An evaluation pass keeps its world size.")
            )
        if lanes % layout.world_size:
            raise StateError(
                f"Cannot resume on world size {layout.world_size}: the state has {lanes} lanes, so the valid world "
                f"sizes are {listed(divisors(lanes))}. To leave room for others, start a run with more lanes."
            )
        own = lanes // layout.world_size
        if layout.batch_size and layout.batch_size % own:
            raise StateError(
                f"Cannot resume with batch size {layout.batch_size} on world size {layout.world_size}: the state has "
                f"{lanes} lanes, so the valid batch sizes are {own}, {2 * own}, {3 * own} and other multiples of {own}."
            )
        return replace(layout, lanes=lanes)


def _count(value: Any) -> int:
    if isinstance(value, (bool, str)) or int(value) != value or value < 0:
        raise ValueError(f"{value!r} is no count")
    return int(value)
