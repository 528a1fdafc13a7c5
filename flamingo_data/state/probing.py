"""Runs the small reads that planning needs, such as a shard's size: on threads, and split among the ranks."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, NamedTuple, Protocol, TypeVar

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ShardError, StoreError
from flamingo_data.sources.blocks import ShardErrorArgs
from flamingo_data.sources.source import Source
from flamingo_data.stores.local import close_files
from flamingo_data.stores.streams import ReadContext

logger = logging.getLogger("flamingo_data")

THREADS = 16


class ProbeResult(Protocol):
    """A named tuple of plain data, so that it can be sent to other ranks as JSON."""

    @property
    def error(self) -> ShardErrorArgs | None: ...


T = TypeVar("T", bound=ProbeResult)


class ProbeRequest(NamedTuple):
    source: Source
    shard: int
    arguments: tuple[Any, ...] = ()


class RankExchange(Protocol):
    """How a loader's ranks share planning. No method may block on a rank that might never call it."""

    size: int

    def share(self, question: str, count: int, work: Callable[[range], list[Any]]) -> tuple[list[Any], bool]:
        """Return `work(range(count))`, split among the ranks that ask the same `question`.

        Also return whether all ranks are sure to get this same answer.
        """

    def others(self, topic: str, own: Any, is_first: bool) -> list[Any]:
        """Publish `own`, and return what some other ranks published for `topic`. `is_first` marks the first batch."""


class ShardProber:
    """Runs probe functions on shards, and keeps track of their traffic and errors."""

    def __init__(self, limits: Limits, exchange: RankExchange, raises: bool) -> None:
        """With `raises`, a shard that cannot be read ends the planning with its error."""
        self.limits, self.exchange, self._raises = limits, exchange, raises
        #: The traffic of remote probes, until the loader moves it to its stats.
        self.readings: list[ReadContext] = []
        self._failed_rounds = 0
        #: The errors that went into this rank's plan, and perhaps not into the others'.
        self._unconfirmed: list[tuple[Callable[..., ProbeResult], list[ProbeRequest], list[ShardErrorArgs]]] = []

    def alone(self, function: Callable[..., T], requests: Sequence[ProbeRequest]) -> list[T]:
        """Return `function(source, shard, *arguments, reading)` for each request, all run on this rank."""
        cancelled = ReadContext().cancelled

        def take(request: ProbeRequest) -> T:
            reading = ReadContext(self.limits, cancelled=cancelled)
            if not request.source.is_local(request.shard):
                self.readings.append(reading)
            return function(request.source, request.shard, *request.arguments, reading)

        pool = ThreadPoolExecutor(THREADS, "flamingo_data.probe")
        try:
            return list(pool.map(take, requests))
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
            close_files()

    def together(self, kind: type[T], function: Callable[..., T], requests: Sequence[ProbeRequest]) -> list[T]:
        """Like `alone`, but split among the ranks, so that all plan with the same results. `kind` is their type."""
        if not requests:
            return []
        sources = [source.fingerprint() for source in dict.fromkeys(request.source for request in requests)]
        asked = [(request.source.label(request.shard), request.arguments) for request in requests]
        question = digest([kind.__name__, sources, asked, self._failed_rounds], 16)
        answers, is_agreed = self.exchange.share(
            question, len(requests), lambda part: self.alone(function, requests[part.start : part.stop])
        )
        results = [kind(*answer) for answer in answers]
        if failed := [(request, found.error) for request, found in zip(requests, results) if found.error]:
            errors = [error for _, error in failed]
            first = ShardError(*errors[0])
            if self._raises:
                self._failed_rounds += 1  # So that a second try requests again.
                raise first
            shards = {(request.source, request.shard) for request, _ in failed}
            logger.info(f"The order is planned around {len(shards):,} faulty shards. {first}")
            if not is_agreed:
                self._unconfirmed.append((function, [request for request, _ in failed], errors))
        return results

    def confirm_errors(self) -> None:
        """Probe the failed shards again, and raise if one can be read now.

        An error that lasts was seen by all ranks. One that has passed may have been this rank's alone, and then the
        ranks' plans differ.
        """
        for function, requests, errors in self._unconfirmed:
            for found, error in zip(self.alone(function, requests), errors):
                if not found.error:
                    raise StoreError(
                        f"{ShardError(*error)}. That was when this rank planned its order, and it can be read now. "
                        "Other ranks may have planned with it, so samples would repeat and go missing. Start the job "
                        "again. With torch.distributed initialised, the ranks share one plan."
                    )
