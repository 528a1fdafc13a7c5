"""Resharding: starts the next phase of a changed run from what the last phase's lanes have left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from flamingo_data.errors import StateError
from flamingo_data.order.layout import Layout
from flamingo_data.order.passes import START, Cursor, Order
from flamingo_data.order.slices import REMOVED, Grid
from flamingo_data.state.changes import Match
from flamingo_data.state.fingerprint import Fields
from flamingo_data.state.phases import Phase, SourcePlan
from flamingo_data.state.planner import Planner
from flamingo_data.state.positions import Extent, LanePosition, Position, SampleAddress

_UNKNOWN: Extent = {"unknown": 1}
_RESAVE = "Resume once with the run's own settings, save a state, and make the change from that one."


class Resharder:
    """Makes the next phase and its position.

    `position` must hold all lanes if any source is resharded, and otherwise this rank's.
    """

    def __init__(
        self,
        saved: Sequence[SourcePlan],
        orders: Sequence[Order],
        position: Position,
        layout: Layout,
        changed_options: Mapping[int, Fields],
    ) -> None:
        """`changed_options` has the old task options of each saved source whose samples may now be split otherwise."""
        self._changed_options = changed_options
        self._saved, self._orders, self._position, self._layout = saved, orders, position, layout
        self._reached = {lane: _reached(parts) for lane, parts in position.lanes.items()}

    def next_phase(
        self, number: int, shuffle: str, matches: Sequence[Match | None], planner: Planner, recut: Sequence[int]
    ) -> tuple[Phase, Position]:
        """Return the new phase and its first position. Sources in `recut` are resharded; others keep their order."""
        layout, own = self._layout, self._layout.own_lanes
        wanted = [index for index, match in enumerate(matches) if not match or index in recut]
        fresh = dict(zip(wanted, planner.plans(wanted, layout, shuffle)))
        plans, cursors = [], []
        for index, match in enumerate(matches):
            if index in fresh:
                plans.append(self._continued(match, fresh[index]))
                cursors.append(dict.fromkeys(own, START))
            elif match:
                old = self._saved[match.saved]
                plans.append(SourcePlan(old.name, old.label, self._orders[match.saved], old.catalog, old.marks))
                cursors.append({lane: self._cursor(lane, match.saved) for lane in own})
        gone = sorted(set(range(len(self._saved))) - {match.saved for match in matches if match})
        set_aside = [self._set_aside(place)._replace(held=self._held({place: (0, None)})) for place in gone]
        carried = self._held({match.saved: (index, match.new_numbers) for index, match in enumerate(matches) if match})
        lanes = {
            lane: {"read": [each[lane] for each in cursors], **({"carried": carried[lane]} if carried[lane] else {})}
            for lane in own
        }
        return Phase(number, shuffle, plans, set_aside), self._position._replace(lanes=lanes, inherits=True)

    def _continued(self, match: Match | None, fresh: SourcePlan) -> SourcePlan:
        """The plan for a new or resharded source, given the plan that a new run would make for it."""
        if not match:  # Its place in the list may be an older source's label.
            return fresh._replace(label=f"{fresh.name}/new")
        if match.new_numbers == []:
            raise StateError(f"Cannot change the shards: this state does not list them. {_RESAVE}")
        order = self._resharded(match.saved, fresh.order.grid, match.new_numbers)
        return fresh._replace(label=self._saved[match.saved].label, order=order)

    def _set_aside(self, place: int) -> SourcePlan:
        """The plan for a removed source, with its cursors, so that it can go on if it comes back."""
        plan, order = self._saved[place], self._orders[place]
        if order.lanes != self._layout.lanes:
            return plan._replace(order=self._resharded(place, order.grid, None), cursors={})
        return plan._replace(order=order, cursors={lane: self._cursor(lane, place) for lane in self._layout.own_lanes})

    def _resharded(self, place: int, grid: Grid, numbers: Sequence[int] | None) -> Order:
        old, layout = self._orders[place], self._layout
        cursors = [self._cursor(lane, place) for lane in range(old.lanes)]
        return old.resharded(cursors, grid, numbers or range(old.grid.shards), layout.lanes, layout.own_lanes)

    def _cursor(self, lane: int, place: int) -> Cursor:
        cursors = self._reached[lane].get("read", ())
        if place < len(cursors):
            return cursors[place]
        return self._saved[place].cursors.get(lane, START) if self._position.inherits else START

    def _held(self, sources: Mapping[int, tuple[int, Sequence[int] | None]]) -> dict[int, list[SampleAddress]]:
        """The addresses of the samples that stages held, by new lane.

        `sources` maps each saved source to its new index and its shards' new numbers. A sample stays in its lane,
        unless the number of lanes has changed.
        """
        layout, stays = self._layout, self._layout.lanes == self._orders[0].lanes
        held: dict[int, list[SampleAddress]] = {lane: [] for lane in layout.own_lanes}
        dealt = 0
        for lane, parts in sorted(self._position.lanes.items()):
            aside = [(place, *rest) for place in sources for _, *rest in self._saved[place].held.get(lane, ())]
            own = (*parts.get("held", ()), *self._reached[lane].get("carried", ()), *aside * self._position.inherits)
            split = {source for source, _, _, _, piece, *_ in own if piece}
            for source, visit, offset, shard, piece, *extent in own:
                index, numbers = sources.get(source, (REMOVED, None))
                if REMOVED not in (index, shard := numbers[shard] if numbers else shard):
                    if source in self._changed_options:
                        extent = [self._changed(source, source in split, *extent)]
                    address = index, visit, offset, shard, piece, *extent
                    held.get(lane if stays else dealt % layout.lanes, []).append(address)
                    dealt += 1
        return held

    def _changed(self, source: int, shows_pieces: bool, extent: Extent = _UNKNOWN) -> Extent:
        """Mark a held piece's extent as cut under other task options.

        For a task without a `splits` option, `shows_pieces` says that the source was seen to split.
        """
        if "unknown" not in extent:
            return {**extent, "changed": {}}
        splits = self._saved[source].settings.get("task.splits", shows_pieces or None)
        before = {**({} if splits is None else {"splits": splits}), **self._changed_options[source]}
        return {**extent, "changed": {**before, **extent.get("changed", {})}}


def _reached(parts: LanePosition) -> LanePosition:
    """A lane's position after the samples that its stages hold."""
    if parts.get("pack") and "reached" not in parts:
        raise StateError(f"Cannot change the run: this state does not list the examples that wait for a row. {_RESAVE}")
    return parts.get("reached", parts)
