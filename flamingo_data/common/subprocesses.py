"""Runs a generator over many items in fresh interpreters, for work that is done while a loader is built or runs.

`multiprocessing` will not do there: a fork would copy the locks of the trainer's threads, a spawned child would run the
trainer's script again, and a daemonic process may have no children.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Callable, NamedTuple, TypeVar

from flamingo_data.errors import WorkerError

T = TypeVar("T")
R = TypeVar("R")


class _Ended(NamedTuple):
    error: Exception | None


def yield_from_processes(
    function: Callable[[T], Iterable[R]], items: Sequence[T], workers: int
) -> Generator[R, None, None]:
    """Yield all that `function` yields for each item, as it comes. Closing the generator ends the children at once."""
    if min(workers, len(items)) <= 1:
        for item in items:
            yield from function(item)
        return
    waiting = list(reversed(items))
    with ExitStack() as stack:
        idle, busy = [_start(stack) for _ in range(min(workers, len(items)))], list[Any]()
        while waiting or busy:
            try:
                while idle and waiting:
                    busy.append(idle.pop())
                    busy[-1].send((function, waiting.pop()))
                child: Any = wait(busy)[0]
                message = child.recv()
            except (EOFError, ConnectionError):
                raise WorkerError("A process that was making an index died, perhaps for lack of memory.") from None
            busy.remove(child)
            if not isinstance(message, _Ended):
                busy.append(child)  # At the end, so that each gets its turn.
                yield message
            elif message.error:
                raise message.error
            else:
                idle.append(child)


def _start(stack: ExitStack) -> Connection:
    ours, theirs = Pipe()
    with theirs:
        program = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve({theirs.fileno()})"
        command = [sys.executable, "-c", program, *map(os.path.abspath, sys.path)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    stack.enter_context(process)
    stack.callback(process.kill)
    return stack.enter_context(ours)


def serve(descriptor: int) -> None:
    """A child's whole life. It ends at its first message after the parent has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    with Connection(descriptor) as parent, suppress(EOFError, ConnectionError):
        while True:
            function, item = parent.recv()
            try:
                for result in function(item):
                    parent.send(result)
            except Exception as error:
                parent.send(_Ended(error))
            else:
                parent.send(_Ended(None))
