"""A worker process, used when `processes` is above 1. Its threads run the jobs that the coordinator sends."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Callable

from flamingo_data.runtime.channel import Channel, Unpicklable
from flamingo_data.runtime.child import reportable
from flamingo_data.stream.pipeline import StreamSpec
from flamingo_data.stream.spec import LoaderSpec

#: Each worker thread has one job running and one waiting, so that it never waits for the coordinator.
CHANNELS_PER_WORKER = 2


def work(stream: StreamSpec, channels: Sequence[Channel]) -> None:
    """Serve each channel on its own thread: receive a job, run it, and send back the result or the error."""
    running = threading.Semaphore(len(channels) // CHANNELS_PER_WORKER)
    for channel in channels[1:]:
        threading.Thread(target=_serve, args=(stream.spec, channel, running), daemon=True).start()
    _serve(stream.spec, channels[0], running)


def _serve(spec: LoaderSpec, channel: Channel, running: threading.Semaphore) -> None:
    def answer(job: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            with running:
                result = job(spec, *arguments)
            channel.send(result)
        except BaseException as error:
            channel.send(error if isinstance(error, Unpicklable) else reportable(error))

    with suppress(OSError, EOFError):  # The coordinator is gone.
        while True:
            answer(*channel.receive())
