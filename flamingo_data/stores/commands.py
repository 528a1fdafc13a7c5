"""Runs the shell command of a `pipe:` location, and removes secrets from its error messages."""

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
from typing import Callable

from flamingo_data.common.limits import MB
from flamingo_data.stores.errors import TransientError
from flamingo_data.stores.locations import PIPE, name_of, redact
from flamingo_data.stores.retries import MinimumRate
from flamingo_data.stores.streams import ReadContext

# A small process that kills the command when ours ends, even by SIGKILL: its stdin then closes.
_GUARD = 'read -r _; kill -s KILL -- "-$0"'
_POLL_SECONDS = 0.1
_PROGRAM = re.compile(r"(?:^|[|;&]\s)\s*([\w./-]+)(?=\s|$)")
_WORD = re.compile(r"[^\s'\"=;|&()<>]+")
_SHORTEST_SECRET = 6
_SECRET_NAME = "(?:pass|pwd|token|secret|key|credential|auth)"
# As in `--password x`, `TOKEN=x`, `-p x` and `-u user:x`.
_NAMED_SECRET = re.compile(rf"(?:{_SECRET_NAME}\w*[=:\s]+|\s-p\s*|\s(?:-u|--user)\W*[^\s:]*:)['\"]?([^\s'\"]+)", re.I)
_SECRET_VARIABLE = re.compile(rf"{_SECRET_NAME}(?<!^PWD)(?<!^OLDPWD)", re.I)
_VARIABLE = re.compile(r"\$\{?(\w+)")


class Command:
    """One run of a shell command, in a process group of its own."""

    def __init__(self, command: str, reading: ReadContext) -> None:
        bash = shutil.which("bash")
        shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
        self._reading, self._rate = reading, MinimumRate(reading.limits)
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
        if self._process.returncode is None:  # Once it is reaped, its id may belong to another process.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def read(self, most: int) -> bytes:
        """Return up to `most` bytes of output, and none at its end. A stall raises `TransientError`."""
        started = time.monotonic()
        self._wait(self._selector.select, "wrote nothing")
        if piece := os.read(self._output, min(most, MB // 16)):
            self._rate.note(len(piece), time.monotonic() - started)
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
        while not happens_within(_POLL_SECONDS):
            if time.monotonic() > deadline or self._reading.cancelled.is_set():
                raise TransientError(f"the command {failure} for {seconds:g} s")

    def last_error_line(self) -> str:
        """The last line that the command wrote to stderr."""
        size = os.fstat(self._errors.fileno()).st_size
        tail = os.pread(self._errors.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
        return tail.strip().rpartition("\n")[2]


def without_secrets(message: str, location: str) -> str:
    """Remove from a command's error message whatever may be a secret.

    Programs often quote their arguments, and any word of the command but a program's or the shard's name may be a
    token.
    """
    command, name = location[len(PIPE) :], name_of(location)
    named = set(_VARIABLE.findall(command))
    values = {value for key, value in os.environ.items() if key in named or _SECRET_VARIABLE.search(key)}
    words = {word for word in set(_WORD.findall(command)) - set(_PROGRAM.findall(command)) if not word.endswith(name)}
    secrets = {word for word in words | values if len(word) >= _SHORTEST_SECRET}
    secrets |= {word for word in _NAMED_SECRET.findall(command) if not word.endswith(name)}
    secrets |= {os.environ[key] for key in named if os.environ.get(key) and _SECRET_VARIABLE.search(key)}
    message = redact(message)
    for secret in sorted(secrets, key=len, reverse=True):
        is_short = len(secret) < _SHORTEST_SECRET  # Then it may also be part of an innocent word.
        message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)" if is_short else re.escape(secret), "...", message)
    return message[-300:]
