"""When a failed request is retried, how long the pauses are, and when to give up."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Hashable

from flamingo_data.common.limits import Limits
from flamingo_data.stores.errors import Busy, TransientError
from flamingo_data.stores.locations import redact

logger = logging.getLogger("flamingo_data")

_FIRST_BACK_OFF_SECONDS = 0.25
_LONGEST_BACK_OFF_SECONDS = 20.0
_RETRIES_BEFORE_FIRST_ANSWER = 4
_SECONDS_BETWEEN_WARNINGS = 30
_DEFAULT_RETRIES = Limits.model_fields["retries"].default

#: Stores that have answered. Any other is more likely mistyped than down. Workers start with a copy.
answered_stores: set[Hashable] = set()
_last_warnings: dict[Hashable, float] = {}


class MinimumRate:
    """Fails a transfer that is slower than `limits.least_bytes_per_second`.

    Only time spent waiting for bytes counts.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits, self._bytes, self._seconds = limits, 0, 0.0

    def note(self, received: int, seconds: float) -> None:
        """Record that `received` bytes took `seconds`. Raises `TransientError` if the transfer is too slow."""
        self._bytes += received
        self._seconds += seconds
        if self._seconds < self._limits.stall_seconds:
            return
        received, seconds, self._bytes, self._seconds = self._bytes, self._seconds, 0, 0.0
        if not received:
            raise TransientError(f"no answer for {self._limits.stall_seconds:g} s")
        if received < self._limits.least_bytes_per_second * seconds:
            raise TransientError(f"only {received:,} bytes came in {seconds:.3g} s (limits.least_bytes_per_second)")


class RetryPolicy:
    """Counts one reader's failed attempts and decides whether to retry.

    Progress at the minimum rate resets the count.
    """

    def __init__(self, store: Hashable, label: str, limits: Limits, most_retries: int | None = None) -> None:
        self._store, self._label, self._limits, self._most_retries = store, label, limits, most_retries
        #: The failed attempts of this outage, and how long it has lasted.
        self.attempts, self._lost_seconds = 0, 0.0
        self._bytes, self._seconds, self._unlikely_retries = 0, 0.0, 0

    def note_answer(self) -> None:
        """Record that the store has answered, so that later failures count as an outage and not as a wrong address."""
        answered_stores.add(self._store)

    def note_progress(self, received: int, seconds: float) -> None:
        self._bytes += received
        self._seconds += seconds

    def wait(self, error: TransientError, seconds: float, cancelled: threading.Event) -> bool:
        """Pause after an attempt that took `seconds` to fail. False if it is time to give up."""
        if isinstance(error, Busy):
            self.note_answer()
        spent = self._seconds + seconds
        if self._bytes and self._bytes >= self._limits.least_bytes_per_second * max(spent, 1):
            self.attempts, self._lost_seconds, self._unlikely_retries, spent = 0, 0.0, 0, seconds
        self._bytes, self._seconds = 0, 0.0
        self.attempts += 1
        self._unlikely_retries += error.final_error is not None
        self._lost_seconds += spent
        least, most = self._retries()
        seconds_left = self._limits.outage_seconds - self._lost_seconds
        is_over = self.attempts > most or (self.attempts > least and seconds_left <= 0)
        if is_over or self._unlikely_retries > self._limits.retries or cancelled.is_set():
            return False
        pause = max(_back_off(self.attempts - 1), _jittered(error.retry_after, 1, 1.1))
        pause = min(pause, seconds_left if self.attempts > least else self._limits.outage_seconds)
        by_time = most == math.inf and seconds_left > 0
        self._warn(error, pause, f"{seconds_left:,.0f} s" if by_time else f"attempt {(least or most) + 1}")
        self._lost_seconds += pause
        return not cancelled.wait(pause)

    def advice(self) -> str:
        """The last sentences of the error message after giving up: what to check, and which limit to raise."""
        if self._store not in answered_stores:
            more = f"raise limits.retries above {max(self._limits.retries, _DEFAULT_RETRIES)}"
            return f"Check the address, the credentials and the store, or {more}, or limits.stall_seconds."
        least, most = self._retries()
        is_by_count = self.attempts > most or (least and self.attempts == least + 1)
        limit = "retries" if is_by_count else "outage_seconds"
        return f"It was waited for {self._lost_seconds:,.0f} s. Check the store, or raise limits.{limit}."

    def _retries(self) -> tuple[int, float]:
        """The least and the most retries. In between, `limits.outage_seconds` ends the wait."""
        if self._most_retries is not None:
            return self._most_retries, self._most_retries
        retries = self._limits.retries
        if self._store not in answered_stores:
            return (retries, retries) if retries > _DEFAULT_RETRIES else (0, min(retries, _RETRIES_BEFORE_FIRST_ANSWER))
        return retries if retries > _DEFAULT_RETRIES else 0, retries if retries < _DEFAULT_RETRIES else math.inf

    def _warn(self, error: TransientError, pause: float, end: str) -> None:
        now, kind = time.monotonic(), (self._store, pause > _SECONDS_BETWEEN_WARNINGS)
        if now - _last_warnings.get(kind, -math.inf) >= _SECONDS_BETWEEN_WARNINGS:
            _last_warnings[kind] = now
            text = "Waiting for %s: %s. Attempt %d follows in %.1f s; giving up after %s."
            logger.warning(text, self._label, redact(str(error)), self.attempts + 1, pause, end)


def _back_off(attempt: int) -> float:
    return _jittered(min(_FIRST_BACK_OFF_SECONDS * 2 ** min(attempt, 16), _LONGEST_BACK_OFF_SECONDS), 0.75, 1.25)


def _jittered(seconds: float, least: float, most: float) -> float:
    """Scale by a random factor, so that thousands of ranks do not retry at the same instant."""
    return seconds * random.SystemRandom().uniform(least, most)
