"""The coordinator process. It runs the stages, so that they do not compete with the trainer for the GIL."""

from __future__ import annotations

from collections.abc import Sequence

from flamingo_data.runtime.channel import Channel
from flamingo_data.runtime.cursors import MovedCursors
from flamingo_data.runtime.pool import Pool
from flamingo_data.stream.pipeline import StreamSpec, produce


def coordinate(stream: StreamSpec, channels: Sequence[Channel]) -> None:
    """Make batches, and send one each time the trainer asks.

    The first channel is the trainer's; the rest lead to worker processes.
    """
    (trainer, *workers), cursors = channels, MovedCursors()
    for output in produce(stream, Pool(stream.spec, workers)):
        trainer.receive()
        trainer.send(cursors.shorten(output))
