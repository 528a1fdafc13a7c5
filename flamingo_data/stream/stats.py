"""Counts of delivered and skipped samples, errors and traffic, behind `Loader.stats()`."""

from __future__ import annotations

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import Any, Callable, NamedTuple, TypeVar

from flamingo_data.errors import BadSample, ShardError, Skip
from flamingo_data.stores.streams import ReadContext

T = TypeVar("T")

logger = logging.getLogger("flamingo_data")

_EXAMPLES_PER_REASON = 5
_LONGEST_DETAIL = 400
_COUNTED_BY_SOURCE = ("tokens", "labels", "images", "truncated")
_UNLIMITED_WARNINGS = 5
_SECONDS_BETWEEN_WARNINGS = 60


class Incident(NamedTuple):
    """One skipped sample or failed shard, kept as an example of its reason."""

    shard: str
    key: str
    detail: str
    is_error: bool


class Traffic(NamedTuple):
    """What reading one window took."""

    bytes_fetched: int
    requests: int
    retries: int

    def plus(self, other: Traffic) -> Traffic:
        return Traffic(*map(add, self, other))


class Stats:
    """Counts for some batches. They travel with those batches, so work that is only prefetched is never reported."""

    def __init__(self) -> None:
        self.delivered: Counter[str] = Counter()  # By source.
        self.skipped: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self.stand_ins: Counter[str] = Counter()  # By kind of media.
        #: For each of `_COUNTED_BY_SOURCE`.
        self.by_source: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.incidents: dict[str, list[Incident]] = {}
        self.shard_errors: dict[str, tuple[str, str]] = {}
        self.bytes_read = self.bytes_fetched = self.requests = self.retries = self.filler_rows = self.padding_tokens = 0
        #: What the stages have waited for, or spent, by kind of work.
        self.seconds: dict[str, float] = {}

    def skip(self, skip: Skip, shard: str, key: str) -> None:
        self.skipped[skip.reason] += 1
        incidents = self.incidents.setdefault(skip.reason, [])
        if len(incidents) < _EXAMPLES_PER_REASON:
            incidents.append(Incident(shard, key, skip.detail[:_LONGEST_DETAIL], isinstance(skip, BadSample)))

    def note(self, notes: Sequence[str], source: str) -> None:
        """Count what was lost from one sample."""
        self.notes.update(notes)
        if "truncated" in notes:
            self.by_source["truncated"][source] += 1

    def shard_error(self, error: ShardError) -> None:
        self.shard_errors[error.shard] = error.reason, error.detail

    def timed(self, kind: str, work: Callable[[], T]) -> T:
        """Return `work()`, and add its time to `seconds[kind]`."""
        began = time.perf_counter()
        result = work()
        self.seconds[kind] = self.seconds.get(kind, 0) + time.perf_counter() - began
        return result

    def add_traffic(self, reading: ReadContext | Traffic) -> None:
        self.bytes_fetched += reading.bytes_fetched
        self.requests += reading.requests
        self.retries += reading.retries

    def add(self, other: Stats) -> None:
        for mine, theirs in (self.delivered, other.delivered), (self.skipped, other.skipped), (self.notes, other.notes):
            for name, count in theirs.items():
                mine[name] += count
        for reason, incidents in other.incidents.items():
            known = self.incidents.setdefault(reason, [])
            if len(known) < _EXAMPLES_PER_REASON:
                known[:] = list(dict.fromkeys(known + incidents))[:_EXAMPLES_PER_REASON]
        self.stand_ins.update(other.stand_ins)
        self.shard_errors.update(other.shard_errors)
        self.bytes_read += other.bytes_read
        self.bytes_fetched += other.bytes_fetched
        self.requests += other.requests
        self.retries += other.retries
        for kind, seconds in other.seconds.items():
            self.seconds[kind] = self.seconds.get(kind, 0) + seconds
        self.filler_rows += other.filler_rows
        self.padding_tokens += other.padding_tokens
        for kind, counts in other.by_source.items():
            self.by_source[kind].update(counts)

    def drain(self) -> Stats:
        """Return the counts so far, and reset them."""
        drained = Stats()
        self.__dict__, drained.__dict__ = drained.__dict__, self.__dict__
        return drained

    def failed_shards(self) -> dict[str, list[Incident]]:
        by_reason: dict[str, list[Incident]] = {}
        for shard, (reason, detail) in self.shard_errors.items():
            by_reason.setdefault(reason, []).append(Incident(shard, "", detail, True))
        return by_reason


class RunningStats:
    """The sum over the batches that the trainer has received. Errors are logged as they arrive."""

    def __init__(self) -> None:
        self._total = Stats()
        self._batches, self._wait_seconds = 0, 0.0
        self._warnings: Counter[str] = Counter()
        self._last_warning: dict[str, float] = {}

    def record(self, stats: Stats, batches: int, wait_seconds: float) -> None:
        for shard, (reason, detail) in stats.shard_errors.items():
            if shard not in self._total.shard_errors:
                self._warn(f"{reason} shard", "Shard %s is %s: %s.", shard, reason, detail)
        for reason, incidents in stats.incidents.items():
            for shard, key, detail, is_error in incidents:
                if is_error:
                    self._warn(reason, "Skipped sample %r of shard %s (%s): %s.", key, shard, reason, detail)
        self._total.add(stats)
        self._batches += batches
        self._wait_seconds += wait_seconds

    def _warn(self, kind: str, message: str, *arguments: str) -> None:
        self._warnings[kind] += 1
        if self._warnings[kind] >= _UNLIMITED_WARNINGS:
            if time.monotonic() < self._last_warning.get(kind, float("-inf")) + _SECONDS_BETWEEN_WARNINGS:
                return
            self._last_warning[kind] = time.monotonic()
            message += " This kind is now logged at most once a minute; stats() counts them all."
        logger.warning(message, *arguments)

    def as_dict(self) -> dict[str, Any]:
        total, failed = self._total, self._total.failed_shards()
        return {
            "batches": self._batches,
            "delivered": sum(total.delivered.values()),
            "delivered_by_source": dict(total.delivered),
            **{f"{kind}_by_source": dict(total.by_source[kind]) for kind in _COUNTED_BY_SOURCE},
            "padding_tokens": total.padding_tokens,
            "skipped": dict(total.skipped),
            "skipped_examples": _examples(total.incidents, ("shard", "key", "detail")),
            "notes": dict(total.notes),
            "filler_rows": total.filler_rows,
            "stand_ins": dict(total.stand_ins),
            "shard_errors": {reason: len(shards) for reason, shards in failed.items()},
            "shard_error_examples": _examples(failed, ("shard", "detail")),
            "bytes_read": total.bytes_read,
            "bytes_fetched": total.bytes_fetched,
            "requests": total.requests,
            "retries": total.retries,
            "wait_seconds": self._wait_seconds,
        }


def _examples(incidents: Mapping[str, list[Incident]], fields: tuple[str, ...]) -> dict[str, list[dict[str, str]]]:
    return {
        reason: [{name: getattr(incident, name) for name in fields} for incident in some[:_EXAMPLES_PER_REASON]]
        for reason, some in incidents.items()
    }


def sum_stats(stats: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up the `stats()` of several ranks."""
    total: dict[str, Any] = {}
    for one in stats:
        for name, value in one.items():
            if isinstance(value, Mapping):
                total[name] = sum_stats([total.get(name, {}), value])
            elif isinstance(value, list):
                total[name] = (total.get(name, []) + value)[:_EXAMPLES_PER_REASON]
            else:
                total[name] = total.get(name, 0) + value
    return total


def flatten_stats(stats: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The numbers in `stats()` under names such as `skipped/no_caption`, for a metrics logger."""
    flat: dict[str, float] = {}
    for name, value in stats.items():
        if isinstance(value, Mapping):
            flat.update(flatten_stats(value, f"{prefix}{name}/"))
        elif not isinstance(value, list):
            flat[prefix + name] = value
    return flat
