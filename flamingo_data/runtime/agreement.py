"""Checks that all ranks have planned the same order. Otherwise samples would repeat and go missing."""

from __future__ import annotations

import json
from dataclasses import astuple
from typing import Any

from flamingo_data.common.digests import digest
from flamingo_data.errors import ConfigError
from flamingo_data.state.epochs import Progress
from flamingo_data.state.phases import Phase
from flamingo_data.state.run_state import RunState

_RECHECK_BACK_OFF = 8


class Agreement:
    """Call `before_batch` and `after_batch` around each batch. They raise if this rank's plan may differ."""

    def __init__(self, run_state: RunState, compares_length: bool) -> None:
        """Set `compares_length` if the epoch's length follows from the data, and so must agree too."""
        self._run_state, self._compares_length = run_state, compares_length
        self._phase: Phase | None = None
        self._phases = self._batches = self._first_epoch = 0
        self._next_recheck = 1

    def before_batch(self, progress: Progress) -> None:
        if self._phase is not (phase := self._run_state.phase):
            if not self._run_state.planner.evaluates:
                self._compare(phase, progress)
            self._phases += 1
            self._phase, self._batches, self._next_recheck, self._first_epoch = phase, 0, 1, progress.epoch
        # Ranks that cannot communicate recheck the shards that failed, at growing intervals and after the first epoch.
        if self._batches + 1 == self._next_recheck:
            self._run_state.planner.prober.confirm_errors()
            self._next_recheck *= _RECHECK_BACK_OFF
        self._batches += 1

    def after_batch(self, progress: Progress) -> None:
        if progress.finished and progress.epoch == self._first_epoch:
            self._run_state.planner.prober.confirm_errors()

    def _compare(self, phase: Phase, progress: Progress) -> None:
        run_state, grids = self._run_state, list[Any]([plan.order.grid for plan in phase.sources])
        if (exchange := run_state.planner.prober.exchange).size == 1:
            return
        rank, length = run_state.layout.rank, run_state.epoch_length if self._compares_length else None
        cuts = [digest(json.dumps(astuple(grid))) for grid in grids]
        topic = f"{self._phases}/{phase.number}/{progress.position.step}"
        for other, other_length, other_cuts in exchange.others(topic, [rank, length, cuts], not self._phases):
            names = [source.name for source, a, b in zip(run_state.planner.sources, cuts, other_cuts) if a != b]
            if names or other_length != length:
                raise ConfigError(
                    f"The ranks disagree on the size of {', '.join(names) or 'the data'}: rank {rank} and rank {other} "
                    "found different shards there, so samples would repeat and go missing. See that all ranks reach "
                    "the same shards and have the same batch size, and start the job again."
                )
