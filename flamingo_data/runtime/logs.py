"""Brings the child processes' log lines to the trainer's logger, where the user's handlers are."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

logger = logging.getLogger("flamingo_data")

_MOST_BYTES = 4000  # So short a write to a pipe never mixes with another process's.


class LogPipe(NamedTuple):
    """The end of the log pipe that the child processes write to, and the trainer's log level."""

    connection: Connection
    level: int

    @classmethod
    def open(cls) -> tuple[LogPipe, threading.Thread]:
        """Return a pipe, and an unstarted thread that logs its lines until all writers have closed it."""
        ours, theirs = Pipe(duplex=False)
        thread = threading.Thread(target=_relay, args=(ours,), name="flamingo_data.logs", daemon=True)
        return cls(theirs, logger.getEffectiveLevel()), thread

    def take_over(self) -> None:
        """In a child, send this package's log lines through the pipe."""
        logger.handlers, logger.propagate = [_Sender(self.connection)], False
        logger.setLevel(self.level)


class _Sender(logging.Handler):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._connection.send_bytes(
                f"{record.levelno} {self.format(record)}".encode(errors="replace")[:_MOST_BYTES]
            )


def _relay(connection: Connection) -> None:
    with connection, suppress(EOFError, OSError):
        while True:
            level, _, message = connection.recv_bytes().decode(errors="replace").partition(" ")
            logger.log(int(level), "%s", message)
