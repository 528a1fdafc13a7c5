"""Shards that a `pipe:` command writes to its standard output."""

from __future__ import annotations

import signal
import time
import zlib
from contextlib import closing, suppress

from flamingo_data.errors import FlamingoDataError, NoUsableDataError, ShardError, StoreError
from flamingo_data.stores.commands import Command, without_secrets
from flamingo_data.stores.errors import TransientError, check_open_files
from flamingo_data.stores.health_checks import HealthChecks
from flamingo_data.stores.locations import PIPE, label_of
from flamingo_data.stores.retries import RetryPolicy
from flamingo_data.stores.streams import ReadContext, RetryingStream, changed_error

_BROKEN_PIPE_STATUS = 128 + signal.SIGPIPE  # As in `cat shard | head -c N`.
_CANNOT_RUN_STATUSES = (126, 127)


class PipeStream(RetryingStream):
    """A command's output. A retry runs the command again, and skips the bytes that were already read."""

    def __init__(self, location: str, reading: ReadContext, health_checks: HealthChecks) -> None:
        super().__init__(location, reading, most_retries=reading.limits.pipe_retries)
        self._command: Command | None = None
        self._checksum, self._health_checks = 0, health_checks
        self._outage = RetryPolicy((PIPE, health_checks.locations[0]), self.label, reading.limits)
        #: Whether the last run produced nothing, and whether a health check succeeded just before it.
        self._was_silent, self._was_store_up = True, False
        self._is_in_outage = False

    def _next_piece(self, most: int) -> bytes:
        # A command that ends in `|| true` succeeds in an outage too.
        while not (piece := super()._next_piece(most)) and self._was_silent:
            if not self._may_be_outage(TransientError("the command wrote nothing"), 0):
                break
            self.close()
            self.reading.retries += 1
        self._outage.note_progress(len(piece), 0)
        return piece

    def _wait_to_retry(self, error: TransientError, seconds: float) -> bool:
        return super()._wait_to_retry(error, seconds) or (self._was_silent and self._may_be_outage(error, seconds))

    def _may_be_outage(self, error: TransientError, seconds: float) -> bool:
        """Whether to run a silent command again because its store may be down. If it is down, this waits first.

        The shard itself is blamed only if another shard's command produced output both before and after its run.
        """
        started, others, cancelled = (
            time.monotonic(),
            self._health_checks.commands_for(self.location),
            self.reading.cancelled,
        )
        if not others or cancelled.is_set():
            return False
        was_up = self._was_store_up
        self._was_store_up = any(other != self.location and self._produces_output(other) for other in others)
        if self._was_store_up:
            return not was_up
        self._is_in_outage = True
        if self._health_checks.worked:
            self._outage.note_answer()
        if self._outage.wait(error, seconds + time.monotonic() - started, cancelled):
            return True
        failure = f"Cannot read {self.label}: {str(error).rstrip('.')}."
        if self._health_checks.worked:
            worked = "It has worked before." if others == [self.location] else "A shard that has worked fails too."
            raise StoreError(f"{failure} {worked} {self._outage.advice()}")
        raise NoUsableDataError(
            f"No command that was tried gives a byte (missing shards: {len(others) + 1}). {failure} "
            f"{self._outage.advice()}"
        )

    def _produces_output(self, location: str) -> bool:
        with suppress(TransientError), closing(self._run(location)) as command:
            if command.read(1):
                self._health_checks.worked.add(location)
                return True
        return False

    def _run(self, location: str) -> Command:
        self.reading.requests += 1
        try:
            return Command(location[len(PIPE) :], self.reading)
        except (OSError, ValueError) as error:
            check_open_files(error, self.label)
            raise StoreError(f"Cannot start {label_of(location)}: {error}.") from None

    def _try_piece(self, most: int) -> bytes:
        if self._command is None:
            self._command, self._was_silent = self._run(self.location), True
            self._catch_up(self._command)
        piece = self._read(self._command, most)
        self._checksum = zlib.crc32(piece, self._checksum)
        return piece

    def _catch_up(self, command: Command) -> None:
        """Skip the bytes that were read before a retry, and check that they are the same."""
        passed = checksum = 0
        while passed < self.position:
            piece = self._read(command, self.position - passed)
            if not piece:
                raise TransientError("the command wrote less than it did before")
            passed, checksum = passed + len(piece), zlib.crc32(piece, checksum)
        if checksum != self._checksum:
            raise changed_error(self.location)

    def _read(self, command: Command, most: int) -> bytes:
        piece = command.read(most)
        self.reading.bytes_fetched += len(piece)
        if piece and self._was_silent:
            self._health_checks.worked.add(self.location)
            if self._is_in_outage:  # The outage used up these retries, not this shard.
                self._retry_policy.attempts = 0
            self._was_silent = self._was_store_up = self._is_in_outage = False
        if piece or (status := command.exit_status()) in (0, _BROKEN_PIPE_STATUS):
            return piece
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        message = f"the command {ending}: {without_secrets(command.last_error_line(), self.location)}".rstrip(": ")
        if status in _CANNOT_RUN_STATUSES:
            raise StoreError(f"Cannot read {label_of(self.location)}: {message}. Install it or fix the PATH.")
        raise TransientError(message)

    def _give_up(self, cause: str, attempts: int) -> FlamingoDataError:
        reason = "damaged" if self.position else "missing"
        return ShardError(reason, f"{cause} ({attempts} attempts, at byte {self.position:,})")

    def close(self) -> None:
        if self._command:
            self._command.close()
        self._command = None
