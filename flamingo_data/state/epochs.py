"""Cuts the endless stream into epochs, and knows how far the trainer has come."""

from __future__ import annotations

from typing import NamedTuple

from flamingo_data.state.positions import Position


class Progress(NamedTuple):
    """How far the trainer has come: its epoch, its position, and the position at which the epoch began."""

    epoch: int
    #: Batches received in this epoch, and whether they were all.
    done: int
    finished: bool
    position: Position
    start: Position


class Epochs:
    """Tracks a loader's `Progress` through iteration, `set_epoch` and loaded states."""

    def __init__(self, length: int | None, continues: bool, training: bool) -> None:
        """`length` is None if an epoch ends with its pass.

        Unless it `continues` the last, each training epoch has an order of its own.
        """
        self._training = training
        self._length, self._continues, fresh = length, continues, Position.fresh(0)
        self.progress = Progress(0, 0, False, fresh, fresh)
        #: True if the position is a guess, made for an epoch that the stream has not reached.
        self.jumped = False
        self._loaded_epoch: int | None = None

    def set(self, epoch: int) -> None:
        """Move as `set_epoch` does. docs/guides/epochs.md lists the cases."""
        now = self.progress
        if self._loaded_epoch is not None and epoch == now.epoch:
            return
        follows = epoch == now.epoch + 1 and not now.position.is_fresh
        if epoch == self._loaded_epoch:  # That epoch was over, and an empty one would be no use.
            self.progress = now._replace(epoch=epoch) if self._continues else now
        elif epoch == now.epoch:
            self.progress = Progress(epoch, 0, False, now.start, now.start)
        elif follows or not self._continues:
            self.progress, self._loaded_epoch = self._beginning(epoch), None
        else:
            fresh = Position.fresh(epoch, epoch * (self._length or 0))
            self.progress, self._loaded_epoch = Progress(epoch, 0, False, fresh, fresh), None
            self.jumped = epoch != 0

    def upcoming(self) -> Progress:
        """The progress that the next batch starts from, which is in the next epoch if this one is finished."""
        return self._beginning(self.progress.epoch + 1) if self.progress.finished else self.progress

    def advance(self, position: Position, batches: int, ends_pass: bool) -> Progress:
        """The progress after `batches` more batches, 0 or 1, that end at `position`. Nothing is changed."""
        done, position = self.progress.done + batches, position._replace(step=self.progress.position.step + batches)
        finished = ends_pass or done == self._length
        return Progress(self.progress.epoch, done, finished, position, self.progress.start)

    def move_to(self, progress: Progress) -> None:
        self.progress, self.jumped, self._loaded_epoch = progress, False, None

    def restore(self, progress: Progress) -> None:
        self.move_to(progress)
        self.progress, self._loaded_epoch = self.upcoming(), progress.epoch

    def _beginning(self, epoch: int) -> Progress:
        position = self.progress.position
        if not self._continues:
            position = Position.fresh(epoch if self._training else 0, position.step)
        return Progress(epoch, 0, False, position, position)
