"""Warns once if the trainer spends much of its time waiting for batches, and names the slow stage."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from flamingo_data.stream.stats import logger

_MOST_WAITING = 0.1
_FEWEST_SECONDS, _FEWEST_BATCHES = 60, 20
_ADVICE = {
    "read": "reading shards. Set cache, raise window_bytes, or move the data nearer",
    "prepare": "the task. Raise workers, or processes if the task is mostly Python",
    "collate": "the task's collate, which runs on one thread. Move its work into prepare",
    "finish": "normalising in the trainer's process. Set uint8_images",
}


class Bottleneck:
    def __init__(self) -> None:
        self._began: float | None = None
        self._batches, self._waited, self._has_spoken = 0, 0.0, False
        self._by_stage: Counter[str] = Counter()

    def record(self, now: float, waited: float, stage_seconds: Mapping[str, float]) -> None:
        """Record one batch's wait. The first batch is left out, since it includes the start-up."""
        if self._began is None or self._has_spoken:
            self._began = now
            return
        self._batches, self._waited = self._batches + 1, self._waited + waited
        self._by_stage.update(stage_seconds)
        elapsed = now - self._began
        if elapsed >= _FEWEST_SECONDS and self._batches >= _FEWEST_BATCHES and self._waited > _MOST_WAITING * elapsed:
            stage, seconds = next(iter(self._by_stage.most_common(1)), ("finish", 0))
            advice = _ADVICE[stage if seconds > self._waited / 2 else "finish"]
            share, self._has_spoken = 100 * self._waited / elapsed, True
            logger.warning("The trainer has waited for batches %.0f%% of its time, mostly for %s.", share, advice)
