"""`RunState`: a loader's lanes and phase, and how they are saved and loaded."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from flamingo_data.errors import MissingLanesError, StateError
from flamingo_data.order.counted import CountedGrid
from flamingo_data.order.layout import Layout, divisors, listed
from flamingo_data.order.passes import START
from flamingo_data.state.changes import Match, differences, earlier_task_options, match_sources, source_differences
from flamingo_data.state.codec import (
    Grouping,
    SavedRun,
    State,
    count,
    encode,
    phase_of_whole_shards,
    reading_a_state,
    was_balanced,
)
from flamingo_data.state.epochs import Progress
from flamingo_data.state.fingerprint import Fields, split_fingerprint
from flamingo_data.state.manifests import resetting_manifest_cuts
from flamingo_data.state.phases import Phase, SourcePlan
from flamingo_data.state.planner import Planner
from flamingo_data.state.positions import Position
from flamingo_data.state.resharding import Resharder

logger = logging.getLogger("flamingo_data")

_MOST_CHANGES_NAMED = 8


@dataclass
class RunState:
    """Holds the current layout and phase. `encode` saves them with a `Progress`, and `load` resumes a saved run."""

    fingerprint: State
    planner: Planner
    #: As the config has it. A state brings its own number of lanes, if that fits.
    given_layout: Layout
    epoch_length: int | None
    lanes_are_chosen: bool
    #: None leaves it to the state.
    shuffle: str | None
    continues_changed_runs: bool
    grouping: Grouping

    def __post_init__(self) -> None:
        self.layout = self.given_layout
        self._phase: Phase | None = None

    @property
    def phase(self) -> Phase:
        """The current phase. A new run's is planned on first use, since that reads from the store."""
        if not self._phase:
            shuffle = self.shuffle or "blocks"
            self._phase = Phase(0, shuffle, self.planner.plans(range(len(self.planner.sources)), self.layout, shuffle))
        return self._phase

    def steps_in_a_pass(self, position: Position | None = None) -> int | None:
        """The steps of a pass if no sample is skipped and each is one row.

        None if the pass was resharded or has lost a source.
        """
        layout, orders = self.layout, [plan.order for plan in self.phase.sources]
        if position and position.inherits and (self.phase.set_aside or any(order.first_pass for order in orders)):
            return None
        if self.planner.evaluates:
            most = max(map(sum, zip(*map(self.planner.samples_by_lane, range(len(orders)), orders))))
        else:
            most = sum(-(-cast(CountedGrid, order.grid).samples // layout.lanes) for order in orders)
        return max(1, -(-most // layout.rows_per_lane))

    def passes_made(self, seed: int, position: Position) -> list[float]:
        """For each source, the passes over it so far, as far as this rank's lanes tell."""
        if position.is_fresh:
            return [0.0] * len(self.planner.sources)
        lanes, orders = self.layout.own_lanes, self.phase.orders(seed, position)
        read = {lane: position.of(lane).get("read", [START] * len(orders)) for lane in lanes}
        return [order.passes_made({lane: read[lane][index] for lane in lanes}) for index, order in enumerate(orders)]

    def encode(self, progress: Progress) -> dict[str, Any]:
        phase = self._phase
        if not phase and self.shuffle == "shards" and not self.planner.counts:
            # Only a phase records `shuffle`, which a loader that leaves it unset takes from the state.
            phase = phase_of_whole_shards(self.fingerprint, self.layout.lanes, self.planner)
        return encode(progress, phase, self.layout, self.fingerprint, self.epoch_length, self.grouping)

    def load(self, given: State | Sequence[State], any_layout: bool = False) -> Progress:
        """Resume from one rank's state or from all ranks', and return the progress.

        Nothing changes if it fails. With `any_layout`, another world size or batch size needs no `on_change`.
        """
        with reading_a_state(), resetting_manifest_cuts(self.planner):
            saved = SavedRun(given, self.planner)
            phase, layout, (position, start) = self._restored(saved, any_layout)
            own = saved.by_lane.get(layout.rank, saved.first)
            done = count(own["batches_done"])
            finished = done == own["epoch_length"]
            if not self.planner.evaluates:
                done = done * count(own["global_batch"]) // layout.global_batch
                finished = finished or done >= (self.epoch_length or done + 1)
            progress = Progress(count(own["epoch"]), done, finished, position, start)
        self._phase, self.layout = phase, layout
        return progress

    def _restored(self, saved: SavedRun, any_layout: bool) -> tuple[Phase | None, Layout, list[Position]]:
        """The phase, the layout, and the current and epoch-start positions to go on from, resharded if need be."""
        settings, fields = split_fingerprint(self.fingerprint)
        changes = [*differences(saved.settings, settings)]
        mismatch = self._lane_mismatch(saved.lanes)
        layout = self.given_layout if mismatch else replace(self.given_layout, lanes=saved.lanes)
        begun = saved.phase(())
        last = begun or replace(saved.phase_of_whole_shards(), shuffle=self.shuffle or "blocks")
        plans = _saved_plans(last, saved)
        matches, shuffle = match_sources(plans, fields, self.planner), self.shuffle or last.shuffle
        names = [source.name for source in self.planner.sources]
        changes += source_differences(plans, len(last.sources), matches, fields, names)
        if shuffle != last.shuffle:
            changes.append(f"shuffle: the state has {last.shuffle!r}, this loader has {shuffle!r}")
        if saved.splits not in (None, splits := self.grouping.splits):
            changes.append(f"packing.split_documents: the state has {saved.splits}, this loader has {splits}")
        then, now = was_balanced(saved.first), self.grouping.balances
        if None not in (then, now) and then != now:
            changes.append(f"balance: the state has {then}, this loader has {now}")
        if not (changes or saved.is_whole):
            changes.append("a setting that the state has, and this loader lacks")
        self._check_allowed(changes, mismatch, any_layout)
        if not begun:  # Nothing was read, so nothing can repeat.
            _check_lanes(saved, range(0) if mismatch else layout.own_lanes, layout)
            return self._first_phase(saved, layout, shuffle), layout, saved.positions([min(saved.by_lane)], None)
        if saved.first["global_batch"] != layout.global_batch or mismatch:
            resized = f"{saved.lanes} lanes and a global batch of {saved.first['global_batch']}"
            resized = f"{resized} become {layout.lanes} and {layout.global_batch}, on world size {layout.world_size}"
        else:
            resized = ""
        if changes or mismatch:
            recuts_all = bool(mismatch) or shuffle != last.shuffle or _windows(saved.settings) != _windows(settings)
            phase, position = self._reshard(saved, plans, layout, shuffle, matches, recuts_all)
            positions = [position, position]
        else:
            _check_lanes(saved, layout.own_lanes, layout)
            phase = self._with_names_and_catalogs(saved.phase(layout.own_lanes), layout)
            positions = saved.positions(layout.own_lanes, phase)
        if changes or resized:
            level = logging.WARNING if layout.rank == 0 and (changes or mismatch) else logging.INFO
            logger.log(
                level, "The run goes on at step %d with changes: %s.", positions[0].step, _named(changes, resized)
            )
        return phase, layout, positions

    def _first_phase(self, saved: SavedRun, layout: Layout, shuffle: str) -> Phase | None:
        """The phase for a pass that was saved before its first batch, or None to plan it as usual.

        A state without `splits` is from a release that counted every shard, so its order must ignore recorded sizes.
        """
        if not self.planner.counts or saved.splits is not None:
            return None
        planner = replace(self.planner, uses_recorded_sizes=False)
        return Phase(0, shuffle, planner.plans(range(len(planner.sources)), layout, shuffle))

    def _reshard(
        self,
        saved: SavedRun,
        before: Sequence[SourcePlan],
        layout: Layout,
        shuffle: str,
        matches: list[Match | None],
        recuts_all: bool,
    ) -> tuple[Phase, Position]:
        sources = self.planner.sources
        recut = [
            index
            for index, match in enumerate(matches)
            if match
            if recuts_all or match.new_numbers is not None or _repeat(before[match.saved]) != sources[index].repeat
        ]
        has_all = len(saved.by_lane) == saved.lanes
        lanes = range(saved.lanes) if recut or recuts_all or has_all else layout.own_lanes
        _check_lanes(saved, lanes, layout)
        last = saved.phase(lanes)
        assert last
        [position], plans = saved.positions(lanes, last, fields=1), _saved_plans(last, saved)
        orders = last.orders(saved.settings["seed"], position, plans)
        resharder = Resharder(plans, orders, position, layout, self._changed_options(saved, plans, matches))
        phase, position = resharder.next_phase(last.number + 1, shuffle, matches, self.planner, recut)
        return self._with_names_and_catalogs(phase, layout), position

    def _changed_options(
        self, saved: SavedRun, plans: Sequence[SourcePlan], matches: Sequence[Match | None]
    ) -> dict[int, Fields]:
        """For each saved source whose samples may now be cut otherwise, the options that its task had instead."""
        settings, fields = split_fingerprint(self.fingerprint)
        splits_alike = saved.splits in (None, self.grouping.splits)
        is_repacked = saved.settings["packing"] != settings["packing"] or not splits_alike
        earlier = {
            match.saved: earlier_task_options(dict(plans[match.saved].settings), own)
            for match, own in zip(matches, fields)
            if match
        }
        return {place: options for place, options in earlier.items() if options or is_repacked}

    def _with_names_and_catalogs(self, phase: Phase | None, layout: Layout) -> Phase:
        """The phase with the sources' current names, and with the shard lists that a state of format 1 lacks."""
        assert phase
        plans = [plan._replace(name=source.name) for plan, source in zip(phase.sources, self.planner.sources)]
        bare = [index for index, plan in enumerate(plans) if not plan.catalog]
        for index, fresh in zip(bare, self.planner.plans(bare, layout, "shards") if not self.planner.evaluates else ()):
            plans[index] = plans[index]._replace(catalog=fresh.catalog, marks=fresh.marks)
        return replace(phase, sources=plans)

    def _lane_mismatch(self, lanes: int) -> str:
        """Why the loader cannot use the state's number of lanes, as the end of a message; empty if it can."""
        layout = self.given_layout
        if lanes == layout.lanes:
            return ""
        if self.lanes_are_chosen or self.planner.evaluates:
            fix = "An evaluation pass keeps its world size" if self.planner.evaluates else "Leave lanes unset"
            return f": the state has lanes={lanes}, this loader has lanes={layout.lanes}. {fix}"
        if lanes % layout.world_size:
            valid = f"the valid world sizes are {listed(divisors(lanes))}"
            return f" on world size {layout.world_size}: the state has {lanes} lanes, so {valid}. Use one of those"
        if layout.batch_size and layout.batch_size % (own := lanes // layout.world_size):
            return (
                f" with batch size {layout.batch_size} on world size {layout.world_size}: the state has {lanes} lanes, "
                f"so the valid batch sizes are {own}, {2 * own}, {3 * own} and other multiples of {own}. Use one"
            )
        return ""

    def _check_allowed(self, changes: list[str], mismatch: str, any_layout: bool) -> None:
        may_change = not self.planner.evaluates
        other_way = ", or set on_change: continue (--data_on_change for get_data) to go on with what is left"
        other_way = other_way if may_change else ""
        if changes and not (may_change and self.continues_changed_runs):
            raise StateError(f"Cannot resume: the run has changed. {_named(changes)}. Undo that{other_way}.")
        if mismatch and not (may_change and (self.continues_changed_runs or any_layout)):
            raise StateError(f"Cannot resume{mismatch}{other_way}.")


def _saved_plans(phase: Phase, saved: SavedRun) -> list[SourcePlan]:
    """The phase's sources with their saved settings, and then those set aside.

    Settings are empty if a checkpoint library has dropped them.
    """
    fields = [*saved.sources, *[{}] * len(phase.sources)]
    return [*(plan._replace(settings=own) for plan, own in zip(phase.sources, fields)), *phase.set_aside]


def _repeat(plan: SourcePlan) -> float:
    return plan.order.grid.passes if isinstance(plan.order.grid, CountedGrid) else 1


def _windows(settings: State) -> tuple[int, int]:
    return settings["window_samples"], settings["window_bytes"]


def _named(changes: list[str], last: str = "") -> str:
    more = [f"{len(changes) - _MOST_CHANGES_NAMED} more"] if len(changes) > _MOST_CHANGES_NAMED else []
    return "; ".join(filter(None, [*changes[:_MOST_CHANGES_NAMED], *more, last]))


def _check_lanes(saved: SavedRun, lanes: range, layout: Layout) -> None:
    if missing := [lane for lane in lanes if lane not in saved.by_lane]:
        raise MissingLanesError(
            f"Cannot resume: rank {layout.rank} of {layout.world_size} needs lanes {listed(missing[:8])}, which this "
            "state lacks. Give each rank its own state or, for another world size or other shards, the list of all "
            "ranks' states from gather_states(). With torch.distributed.checkpoint, save and load "
            "flamingo_data.integrations.torch_checkpoint.LoaderState(loader)."
        )
