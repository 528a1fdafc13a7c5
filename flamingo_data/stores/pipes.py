"""Shards that a `pipe:` command writes to its standard output."""

from __future__ import annotations

import contextlib
import os
import re
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
import zlib
from typing import Callable

from flamingo_data.errors import FlamingoDataError, ShardError, StoreError
from flamingo_data.limits import MB
from flamingo_data.stores.faults import TransientError, check_open_files
from flamingo_data.stores.locations import PIPE, label_of, name_of, redact
from flamingo_data.stores.streams import ReadContext, RetryingStream, changed_error
from flamingo_data.stores.waiting import Pace

# Its input closes when this process ends, however it ends; then it ends the command.
_GUARD = 'read -r _; kill -s KILL -- "-$0"'
_BROKEN_PIPE_STATUS = 128 + signal.SIGPIPE  # As in `cat shard | head -c N`.
_CANNOT_RUN_STATUSES = (126, 127)
_SECONDS_BETWEEN_LOOKS_AT_THE_READER = 0.1
_PROGRAM = re.compile(r"(?:^|[|;&]\s)\s*([\w./-]+)(?=\s|$)")
_WORD = re.compile(r"[^\s'\"=;|&()<>]+")
_SHORTEST_SECRET = 6


class _Command:
    """One run of a shell command, in a process group of its own."""

    def __init__(self, command: str, reading: ReadContext) -> None:
        bash = shutil.which("bash")
        shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
        self._reading, self._pace = reading, Pace(reading.limits)
        with contextlib.ExitStack() as stack:
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            self._process = self._start(stack, [*shell, "-c", command], subprocess.DEVNULL, subprocess.PIPE)
            guard = ["/bin/sh", "-c", _GUARD, str(self._process.pid)]
            stack.callback(self._start(stack, guard, subprocess.PIPE, subprocess.DEVNULL).kill)
            stack.callback(self._kill)
            assert self._process.stdout
            self._output = self._process.stdout.fileno()
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._selector.register(self._output, selectors.EVENT_READ)
            self.close = stack.pop_all().close

    def _start(self, stack: contextlib.ExitStack, words: list[str], stdin: int, stdout: int) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(words, stdin=stdin, stdout=stdout, stderr=self._errors, start_new_session=True)
        return stack.enter_context(process)

    def _kill(self) -> None:
        if self._process.returncode is None:  # Once it is reaped, its number may be another's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def read(self, most: int) -> bytes:
        started = time.monotonic()
        self._wait(self._selector.select, "wrote nothing")
        if piece := os.read(self._output, min(most, MB // 16)):
            self._pace.note(len(piece), time.monotonic() - started)
        return piece

    def exit_status(self) -> int:
        self._wait(self._exits_within, "closed its output but did not exit")
        return self._process.returncode

    def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def _wait(self, happens_within: Callable[[float], object], failure: str) -> None:
        """Wait in short steps, so that closing the loader also ends a command that hangs."""
        seconds = self._reading.limits.stall_seconds
        deadline = time.monotonic() + seconds
        while not happens_within(_SECONDS_BETWEEN_LOOKS_AT_THE_READER):
            if time.monotonic() > deadline or self._reading.cancelled.is_set():
                raise TransientError(f"the command {failure} for {seconds:g} s")

    def last_complaint(self) -> str:
        size = os.fstat(self._errors.fileno()).st_size
        tail = os.pread(self._errors.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
        return tail.strip().rpartition("\n")[2]


def _without_secrets(complaint: str, location: str) -> str:
    """Shells and programs quote their arguments, and any of those but a program or the shard may be a token."""
    command, name = location[len(PIPE) :], name_of(location)
    complaint, words = redact(complaint), set(_WORD.findall(command)) - set(_PROGRAM.findall(command))
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET and not word.endswith(name):
            complaint = complaint.replace(word, "...")
    return complaint[-300:]


class PipeStream(RetryingStream):
    """A retry runs the command again and passes over the bytes already used."""

    def __init__(self, location: str, reading: ReadContext) -> None:
        super().__init__(location, reading, most_retries=reading.limits.pipe_retries)
        self._command: _Command | None = None
        self._checksum = 0

    def _try_piece(self, most: int) -> bytes:
        if self._command is None:
            self.reading.requests += 1
            try:
                self._command = _Command(self.location[len(PIPE) :], self.reading)
            except (OSError, ValueError) as error:
                check_open_files(error, self.label)
                raise StoreError(f"Cannot start {label_of(self.location)}: {error}.") from None
            self._catch_up(self._command)
        piece = self._read(self._command, most)
        self._checksum = zlib.crc32(piece, self._checksum)
        return piece

    def _catch_up(self, command: _Command) -> None:
        passed = checksum = 0
        while passed < self.position:
            piece = self._read(command, self.position - passed)
            if not piece:
                raise TransientError("the command wrote less than it did before")
            passed, checksum = passed + len(piece), zlib.crc32(piece, checksum)
        if checksum != self._checksum:
            raise changed_error(self.location)

    def _read(self, command: _Command, most: int) -> bytes:
        piece = command.read(most)
        self.reading.bytes_fetched += len(piece)
        if piece or (status := command.exit_status()) in (0, _BROKEN_PIPE_STATUS):
            return piece
        ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        complaint = f"the command {ending}: {_without_secrets(command.last_complaint(), self.location)}".rstrip(": ")
        if status in _CANNOT_RUN_STATUSES:
            raise StoreError(f"Cannot read {label_of(self.location)}: {complaint}. Install it or fix the PATH.")
        raise TransientError(complaint)

    def _give_up(self, fault: str, attempts: int) -> FlamingoDataError:
        reason = "damaged" if self.position else "missing"
        return ShardError(reason, f"{fault} ({attempts} attempts, at byte {self.position:,})")

    def close(self) -> None:
        if self._command:
            self._command.close()
        self._command = None
