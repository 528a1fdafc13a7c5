"""Shards that a `pipe:` command writes to its standard output."""

from __future__ import annotations

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import tempfile
import zlib

from flamingo_data.errors import FlamingoDataError, ShardError, StoreError
from flamingo_data.limits import MB
from flamingo_data.shards.locations import PIPE, label_of, redact
from flamingo_data.shards.streams import PassingFault, Reading, RetryingStream, changed_error

# Its input closes when this process ends, however it ends; then it ends the command.
_GUARD = 'read -r _; kill -s KILL -- "-$0"'
_BROKEN_PIPE_STATUS = 128 + signal.SIGPIPE  # As in `cat shard | head -c N`.
_CANNOT_RUN_STATUSES = (126, 127)


class _Command:
    """One run of a shell command, in a process group of its own."""

    def __init__(self, command: str, stall_seconds: float) -> None:
        bash = shutil.which("bash")
        shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
        self._stall_seconds = stall_seconds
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
        if not self._selector.select(self._stall_seconds):
            raise PassingFault(f"the command wrote nothing for {self._stall_seconds:g} s")
        return os.read(self._output, min(most, MB // 16))

    def exit_status(self) -> int:
        try:
            return self._process.wait(self._stall_seconds)
        except subprocess.TimeoutExpired:
            raise PassingFault("the command closed its output but did not exit") from None

    def last_complaint(self) -> str:
        size = os.fstat(self._errors.fileno()).st_size
        tail = os.pread(self._errors.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
        return redact(tail).strip().rpartition("\n")[2][-300:]


class PipeStream(RetryingStream):
    """A retry runs the command again and passes over the bytes already used."""

    def __init__(self, location: str, reading: Reading) -> None:
        super().__init__(location, reading)
        self._command: _Command | None = None
        self._checksum = 0

    def _try_piece(self, most: int) -> bytes:
        if self._command is None:
            self._command = _Command(self.location[len(PIPE) :], self.reading.limits.stall_seconds)
            self._catch_up(self._command)
        piece = self._read(self._command, most)
        self._checksum = zlib.crc32(piece, self._checksum)
        return piece

    def _catch_up(self, command: _Command) -> None:
        passed = checksum = 0
        while passed < self.position:
            piece = self._read(command, self.position - passed)
            if not piece:
                raise PassingFault("the command wrote less than it did before")
            passed, checksum = passed + len(piece), zlib.crc32(piece, checksum)
        if checksum != self._checksum:
            raise changed_error(self.location)

    def _read(self, command: _Command, most: int) -> bytes:
        piece = command.read(most)
        if piece or (status := command.exit_status()) in (0, _BROKEN_PIPE_STATUS):
            return piece
        complaint = f"the command exited with status {status}: {command.last_complaint()}".rstrip(": ")
        if status in _CANNOT_RUN_STATUSES:
            raise StoreError(f"Cannot read {label_of(self.location)}: {complaint}. Install it or fix the PATH.")
        raise PassingFault(complaint)

    def _most_retries(self) -> int:
        return self.reading.limits.pipe_retries

    def _give_up(self, fault: str, attempts: int) -> FlamingoDataError:
        reason = "damaged" if self.position else "missing"
        return ShardError(reason, f"{fault} ({attempts} attempts, at byte {self.position:,})")

    def close(self) -> None:
        if self._command:
            self._command.close()
        self._command = None
