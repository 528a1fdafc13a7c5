"""The bytes of one shard, and the retry loop that every remote kind shares."""

from __future__ import annotations

import random
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from flamingo_data.errors import FlamingoDataError, ShardError, StoreError
from flamingo_data.limits import MB, Limits
from flamingo_data.stores.locations import label_of, redact

_FIRST_BACK_OFF_SECONDS = 0.25
_LONGEST_BACK_OFF_SECONDS = 20.0
_RETRIES_BEFORE_FIRST_CONTACT = 4
_contacted_stores: set[str] = set()


@dataclass
class ReadContext:
    """What one reader's streams share: limits going in, counts coming out."""

    limits: Limits = field(default_factory=Limits)
    retries: int = 0
    #: Of every kind of store, mounts too.
    bytes_fetched: int = 0
    #: To remote stores, and runs of a pipe's command.
    requests: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)

    def __reduce__(self) -> tuple[Any, ...]:
        return process_context, (self.limits,)


@cache
def process_context(limits: Limits) -> ReadContext:
    """Counts what this process reads for records that were found in another."""
    return ReadContext(limits)


@dataclass
class ObjectFacts:
    """What is learnt of a remote object once. Every later read with the same facts is checked against them."""

    #: None also if the server ignores ranges.
    size: int | None = None
    version: tuple[object, ...] = ()
    redirect: str | None = None


class TransientError(Exception):
    """A reset, a 503, a stall: worth another try from the byte reached."""


class AccessDenied(StoreError):
    """Also what a store that may not be listed says of an object that does not exist."""


class ByteSource(ABC):
    """Reads come back short only at the end. Without a `size`, they go forward only."""

    #: Why the bytes ended early. It is kept, not raised, so that what came before is still used.
    failure: ShardError | None = None

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes: ...

    def size(self) -> int | None:
        """None for a pipe, gzip, or a server that ignores ranges."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of a connection or a command, if there is one."""


class Stream(ByteSource):
    """A byte source over something that can only be read piece by piece."""

    def __init__(self) -> None:
        self.position = 0

    @abstractmethod
    def _next_piece(self, most: int) -> bytes:
        """Return bytes from `position` on; none at the end."""

    def _skip_to(self, offset: int) -> None:
        while self.position < offset and self._advance(min(offset - self.position, MB)):
            pass

    def read(self, offset: int, size: int) -> bytes:
        self._skip_to(offset)
        pieces = []
        while offset <= self.position < offset + size and (piece := self._advance(offset + size - self.position)):
            pieces.append(piece)
        return b"".join(pieces)

    def _advance(self, most: int) -> bytes:
        try:
            piece = b"" if self.failure else self._next_piece(min(most, 16 * MB))
        except ShardError as error:
            self.failure, piece = error, b""
        self.position += len(piece)
        return piece


class RetryingStream(Stream):
    """Reconnects at the byte reached, with back-off. Progress resets the count of attempts.

    Given `facts`, it fetches only what each read asks for. Otherwise it reads ahead.
    """

    def __init__(self, location: str, reading: ReadContext, facts: ObjectFacts | None = None) -> None:
        super().__init__()
        self.location, self.reading = location, reading
        self._store = "/".join(label_of(location).split("/")[:3])
        self.facts, self._reads_ahead = facts or ObjectFacts(), facts is None

    @abstractmethod
    def _try_piece(self, most: int) -> bytes:
        """One attempt at `_next_piece`, connecting first if need be. May raise `TransientError`."""

    def _next_piece(self, most: int) -> bytes:
        attempt = 0
        while True:
            try:
                return self._try_piece(most)
            except TransientError as fault:
                self.close()
                if attempt >= self._most_retries() or self.reading.cancelled.wait(back_off(attempt)):
                    raise self._give_up(redact(str(fault)), attempt + 1) from None
                attempt += 1
                self.reading.retries += 1

    def _note_contact(self) -> None:
        _contacted_stores.add(self._store)

    def _most_retries(self) -> int:
        limits = self.reading.limits
        return limits.retries if self._store in _contacted_stores else retries_before_contact(limits)

    def _give_up(self, fault: str, attempts: int) -> FlamingoDataError:
        return StoreError(
            f"Cannot read {label_of(self.location)} at byte {self.position:,} after {attempts} attempts: {fault}. "
            "Check the address and the store, or raise limits.retries or limits.stall_seconds."
        )

    def _check_version(self, *version: object) -> None:
        """None stands for a part that the store left out this time."""
        if any(old != new and None not in (old, new) for old, new in zip(self.facts.version, version)):
            raise changed_error(self.location)
        self.facts.version = version


def back_off(attempt: int) -> float:
    """Seconds to wait. Jitter keeps thousands of ranks from returning at the same instant."""
    pause = min(_FIRST_BACK_OFF_SECONDS * 2 ** min(attempt, 16), _LONGEST_BACK_OFF_SECONDS)
    return pause * random.SystemRandom().uniform(0.75, 1.25)


def retries_before_contact(limits: Limits) -> int:
    """A store that never answered is more likely mistyped than down, so by default it is given up on sooner."""
    return _RETRIES_BEFORE_FIRST_CONTACT if limits.retries == Limits().retries else limits.retries


def changed_error(location: str) -> StoreError:
    return StoreError(
        f"{label_of(location)} changed while it was being read. Leave shards unchanged while a job reads them."
    )
