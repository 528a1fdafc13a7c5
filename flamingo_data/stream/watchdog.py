"""Stops a source that gives nothing usable, and says why."""

from __future__ import annotations

import time
from typing import NoReturn

from flamingo_data.common.limits import Limits
from flamingo_data.errors import NoUsableDataError, ShardError, Skip
from flamingo_data.order.slices import ShardSlice
from flamingo_data.stream.stats import Stats
from flamingo_data.task import Task

# A tiny data set can lose a whole pass to random drops, but not this many samples in a row.
_SKIPS_BEYOND_CHANCE = 64
# A failing pipe takes seconds to give up, so counting up to `limits.shards_in_a_row` would look like a hang.
_SLOW_FAILURES = 16
_WAIT_AT_START_SECONDS = 5


class Watchdog:
    """Counts one source's skips and empty slices since its last accepted sample.

    If there are too many, it raises `NoUsableDataError`.
    """

    def __init__(self, name: str, task: Task, slices_per_pass: int | None, limits: Limits, starting: bool) -> None:
        """`slices_per_pass` is None for a finite pass, which cannot spin and so is only checked at its end."""
        self._name, self._task, self._slices_per_pass, self._limits = name, task, slices_per_pass, limits
        #: True until the first sample of a fresh stream is accepted.
        self.starting = starting
        self._reset()

    def _reset(self) -> None:
        self._stats = Stats()
        self._skips = self._empty_shards = 0
        self._empty_slices: set[tuple[int, int, int]] = set()
        self._first_failure = 0.0

    def accepted(self) -> None:
        self.starting = False
        if self._skips or self._empty_slices or self._empty_shards:
            self._reset()

    def skipped(self, skip: Skip, shard: str, key: str) -> None:
        self._stats.skip(skip, shard, key)
        self._skips += 1
        limit = "skips_at_start" if self.starting else "skips_in_a_row"
        if self._slices_per_pass and self._skips >= getattr(self._limits, limit):
            self._give_up(f"{self._skips:,} samples in a row (limits.{limit})")

    def slice_was_empty(self, part: ShardSlice, error: ShardError | None, is_inherited: bool) -> None:
        """A slice has ended without one accepted sample.

        An inherited one was cut before the run was changed, perhaps far finer, so it is no measure of a pass.
        """
        if not is_inherited:
            self._empty_slices.add((part.shard, part.part, part.first))
        self._empty_shards += bool(error) or not (part.part or is_inherited)  # One block of each shard stands for it.
        if error:
            self._stats.shard_error(error)
            self._first_failure = self._first_failure or time.monotonic()
        if not self._slices_per_pass:
            return
        if len(self._empty_slices) >= self._slices_per_pass and not 0 < self._skips < _SKIPS_BEYOND_CHANCE:
            self._give_up("a whole pass")
        if self._empty_shards >= self._limits.shards_in_a_row:
            self._give_up(f"{self._empty_shards:,} shards in a row (limits.shards_in_a_row)")
        most_seconds = _WAIT_AT_START_SECONDS if self.starting else self._limits.stall_seconds
        if len(self._stats.shard_errors) >= _SLOW_FAILURES and time.monotonic() > self._first_failure + most_seconds:
            self._give_up(f"{self._empty_shards:,} shards in a row")

    def pass_ended(self, is_only_rank: bool) -> None:
        """Raise if a whole pass gave nothing, unless this is one of several ranks and the data may just be small."""
        if self.starting and (is_only_rank or self._stats.shard_errors or self._skips >= _SKIPS_BEYOND_CHANCE):
            self._give_up("a whole pass")

    def _give_up(self, extent: str) -> NoReturn:
        stats = self._stats
        lines = [f"No usable sample in {extent} of {self._name}."]
        for reason, count in stats.skipped.most_common():
            shard, key, detail, _ = stats.incidents[reason][0]
            lines.append(f"  {reason}: {count:,}, such as {key!r} in {shard}" + (f": {detail}" if detail else ""))
        for reason, shards in stats.failed_shards().items():
            lines.append(f"  {reason} shards: {len(shards):,}, such as {shards[0].shard}: {shards[0].detail}")
        if stats.skipped:
            lines.append(self._task.advice(stats.skipped))
        elif stats.shard_errors:
            lines.append("Check the shard pattern. 'flamingo-data validate SHARDS' lists every faulty shard.")
        else:
            lines.append("There are far fewer samples than lanes. Use more data, or fewer ranks or lanes.")
        raise NoUsableDataError("\n".join(lines).strip())
