"""Stops a rank that has planned another order than the rest, with which samples would repeat and go missing."""

from __future__ import annotations

import json
from dataclasses import astuple
from typing import Any

from flamingo_data.common.digests import digest
from flamingo_data.errors import ConfigError
from flamingo_data.state.epochs import Progress
from flamingo_data.state.keeper import StateKeeper
from flamingo_data.state.phases import Phase

_GROWTH_OF_THE_GAP_BETWEEN_LOOKS = 8


class Agreement:
    def __init__(self, keeper: StateKeeper, compares_length: bool) -> None:
        """An epoch's length is compared if it follows from the data."""
        self._keeper, self._compares_length = keeper, compares_length
        self._phase: Phase | None = None
        self._phases = self._batches = self._first_epoch = 0
        self._next_look = 1

    def before_batch(self, progress: Progress) -> None:
        if self._phase is not (phase := self._keeper.phase):
            if not self._keeper.planner.evaluates:
                self._compare(phase, progress)
            self._phases += 1
            self._phase, self._batches, self._next_look, self._first_epoch = phase, 0, 1, progress.epoch
        # Ranks that cannot ask each other look again at faulty shards: ever more seldom, and after the first epoch.
        if self._batches + 1 == self._next_look:
            self._keeper.planner.looks.confirm_faults()
            self._next_look *= _GROWTH_OF_THE_GAP_BETWEEN_LOOKS
        self._batches += 1

    def after_batch(self, progress: Progress) -> None:
        if progress.finished and progress.epoch == self._first_epoch:
            self._keeper.planner.looks.confirm_faults()

    def _compare(self, phase: Phase, progress: Progress) -> None:
        keeper, grids = self._keeper, list[Any]([plan.order.grid for plan in phase.sources])
        if (team := keeper.planner.looks.team).size == 1:
            return
        rank, length = keeper.layout.rank, keeper.epoch_length if self._compares_length else None
        cuts = [digest(json.dumps(astuple(grid))) for grid in grids]
        topic = f"{self._phases}/{phase.number}/{progress.position.step}"
        for other, other_length, other_cuts in team.others(topic, [rank, length, cuts], not self._phases):
            names = [source.name for source, a, b in zip(keeper.planner.sources, cuts, other_cuts) if a != b]
            if names or other_length != length:
                raise ConfigError(
                    f"The ranks disagree on the size of {', '.join(names) or 'the data'}: rank {rank} and rank {other} "
                    "found different shards there, so samples would repeat and go missing. See that all ranks reach "
                    "the same shards and have the same batch size, and start the job again."
                )
