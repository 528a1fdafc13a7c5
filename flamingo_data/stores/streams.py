"""`ByteSource`, the interface to a shard's bytes, and the retry loop that all remote stores share."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import FlamingoDataError, ShardError, StoreError
from flamingo_data.stores.errors import NotFound, Refused, TransientError
from flamingo_data.stores.locations import label_of, redact, root_of
from flamingo_data.stores.retries import RetryPolicy

_LEAVE_UNCHANGED = "Leave shards unchanged while a job reads them."


@dataclass
class ReadContext:
    """Shared by one reader's streams: the limits to obey, a cancel flag, and counters of their traffic."""

    limits: Limits = field(default_factory=Limits)
    retries: int = 0
    #: From every kind of store, also local files.
    bytes_fetched: int = 0
    #: Requests to remote stores, and runs of a pipe's command.
    requests: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)

    def __reduce__(self) -> tuple[Any, ...]:
        return process_context, (self.limits,)


@cache
def process_context(limits: Limits) -> ReadContext:
    """The context that a `ReadContext` becomes when it is sent to another process. There is one for each process."""
    return ReadContext(limits)


@dataclass
class ObjectFacts:
    """What the first read learns about an object.

    Later reads that are given the same facts are checked against them.
    """

    #: None also if the server ignores ranges.
    size: int | None = None
    #: Its length, and then whatever else changes with its bytes.
    version: tuple[object, ...] = ()
    redirect: str | None = None
    #: Whether the server sent the bytes itself, and did not redirect to another.
    is_direct: bool = False

    @property
    def change_marks(self) -> tuple[object, ...]:
        """The parts of `version` after the length, such as an ETag or a time. A part that the store omits is None."""
        return self.version[1:]


class AccessDenied(StoreError):
    """The store refused the request. One that may not be listed also says this of a missing object."""


class ByteSource(ABC):
    """The bytes of one object. A read is short only at the end. If `size()` is None, reads can only go forward."""

    #: Why the bytes ended early. It is kept, not raised, so that what came before is still used.
    failure: ShardError | None = None

    @abstractmethod
    def read(self, offset: int, size: int) -> bytes: ...

    def size(self) -> int | None:
        """None for a pipe, gzip, or a server that ignores ranges."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the connection or the command, if there is one."""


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
    """Reconnects at the byte reached, with back-off.

    Given `facts`, it fetches only what each read asks for. Otherwise it reads ahead.
    """

    #: Whether credentials are refreshed, so that a refusal in mid-read is waited out like an outage.
    _renews_credentials = False

    def __init__(
        self,
        location: str,
        reading: ReadContext,
        facts: ObjectFacts | None = None,
        *,
        store: Hashable = None,
        most_retries: int | None = None,
    ) -> None:
        super().__init__()
        self.location, self.reading, self.label = location, reading, label_of(location)
        self.facts, self._reads_ahead = facts or ObjectFacts(), facts is None
        self._retry_policy = RetryPolicy(store or root_of(location), self.label, reading.limits, most_retries)
        if self.facts.version:
            self._retry_policy.note_answer()

    @abstractmethod
    def _try_piece(self, most: int) -> bytes:
        """Make one attempt at `_next_piece`, connecting if need be. It may raise the errors of `stores/errors.py`."""

    def _next_piece(self, most: int) -> bytes:
        while True:
            started = time.monotonic()
            try:
                piece = self._try_piece(most)
            except (TransientError, NotFound, Refused) as error:
                self.close()
                transient = self._as_transient(error)
                if not self._wait_to_retry(transient, time.monotonic() - started):
                    raise transient.final_error or self._give_up(
                        redact(str(transient)), self._retry_policy.attempts
                    ) from None
                self.reading.retries += 1
            else:
                self._retry_policy.note_progress(len(piece), time.monotonic() - started)
                return piece

    def _wait_to_retry(self, transient: TransientError, seconds: float) -> bool:
        return self._retry_policy.wait(transient, seconds, self.reading.cancelled)

    def _as_transient(self, error: Exception) -> TransientError:
        """Return the error as one to retry, or raise it if it is final.

        "Not found" and "refused" are retried only for an object that has been read before.
        """
        if isinstance(error, TransientError):
            return error
        final_error: StoreError
        if isinstance(error, NotFound):
            self._retry_policy.note_answer()
            if not self.facts.version:
                raise ShardError("missing", str(error)) from None
            final_error = StoreError(f"{self.label} vanished while it was being read ({error}). {_LEAVE_UNCHANGED}")
            return TransientError(str(error), final_error=final_error)
        final_error = AccessDenied(f"Cannot read {self.label}: {error}.")
        if not self.facts.version:
            raise final_error from None
        return TransientError(str(error), final_error=None if self._renews_credentials else final_error)

    def _give_up(self, cause: str, attempts: int) -> FlamingoDataError:
        where = f"{self.label} at byte {self.position:,}"
        return StoreError(f"Cannot read {where} after {attempts} attempts: {cause}. {self._retry_policy.advice()}")

    def _check_version(self, *version: object) -> None:
        """Record the object's version, or raise if it has changed. A part is None if the store left it out."""
        self._retry_policy.note_answer()
        known = self.facts.version or version
        if any(old != new and None not in (old, new) for old, new in zip(known, version)):
            raise changed_error(self.location)
        self.facts.version = tuple(new if old is None else old for old, new in zip(known, version))


def changed_error(location: str) -> StoreError:
    return StoreError(f"{label_of(location)} changed while it was being read. {_LEAVE_UNCHANGED}")
