"""Makes a pass take equally many steps on all ranks. A rank whose data is exhausted repeats a batch of filler."""

from __future__ import annotations

import copy
from typing import Any, Callable

from flamingo_data.errors import ConfigError
from flamingo_data.runtime.ranks import all_ranks, can_communicate
from flamingo_data.state.epochs import Progress
from flamingo_data.state.positions import Position
from flamingo_data.stream.pipeline import PositionedBatch
from flamingo_data.stream.stats import Stats


class EqualSteps:
    def __init__(self, group: Any, world_size: int) -> None:
        self._group, self._world_size = group, world_size
        self._last: PositionedBatch | None = None

    def is_exhausted_at(self, position: Position) -> bool:
        """Whether this rank has no more data in the pass at `position`."""
        return bool(self._last and self._last.position.lanes is position.lanes)

    def forget_filler(self) -> None:
        """Drop the kept batch of filler, so that the stream makes a new one."""
        self._last = None

    def next(
        self, progress: Progress, receive: Callable[[], PositionedBatch], most_steps: Callable[[], int | None]
    ) -> PositionedBatch:
        """Return the next batch from `receive`, or filler.

        It has `ends_pass` only when the pass ends on all ranks. Ranks that cannot communicate all take `most_steps()`
        steps.
        """
        position, done = progress.position, progress.done
        most = None if can_communicate(self._group, self._world_size) else most_steps() or _refuse()
        if self._last and self.is_exhausted_at(position):
            output = self._last._replace(batch=None, stats=Stats())
        else:
            output = receive()
            self._last = output._replace(batch=None) if output.ends_pass else None
        if output.batch is None:
            assert output.filler_batch
            batch, samples, stand_ins, rows, _ = output.filler_batch
            output.stats.stand_ins.update(stand_ins)
            output = output._replace(batch=copy.deepcopy(batch), samples=samples, real_rows=0, rows=rows, weight=0)
        if most is None:
            return output._replace(ends_pass=all_ranks(output.ends_pass, self._group))
        if done + 1 >= most and not output.ends_pass:
            raise ConfigError(
                "This rank has more samples than were counted, so the ranks' steps would differ. Correct the sizes "
                "that are recorded beside the shards, and leave the data unchanged while a job reads it; or "
                "initialise torch.distributed so that ranks can agree on the end."
            )
        return output._replace(ends_pass=done + 1 >= most)


def _refuse() -> int:
    raise ConfigError(
        "With packing or buckets, or after a change in mid-pass, ranks only find the end of a pass by asking each "
        "other. Initialise torch.distributed or Horovod first, or pass their group."
    )
