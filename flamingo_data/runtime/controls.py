"""The methods that the native loader and OpenFlamingo's have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from flamingo_data.runtime.engine import Engine

T = TypeVar("T", bound="Controls")


class Controls:
    _engine: Engine

    @property
    def epoch(self) -> int:
        return self._engine.progress.epoch

    @property
    def batches_done(self) -> int:
        """Batches of the current epoch that were received, also those before a resume."""
        return self._engine.progress.done

    def set_epoch(self, epoch: int) -> None:
        """The next epoch continues the stream; the current one starts again, unless its state was just loaded."""
        self._engine.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says where this rank stands after the last batch that it received."""
        return self._engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from this rank's state, or from the list of all ranks' states, which may be of another world size."""
        self._engine.load_state_dict(state)

    def stats(self) -> dict[str, Any]:
        """The account of the batches that this object has delivered, and of what was skipped on the way to them."""
        return self._engine.stats()

    def close(self) -> None:
        """Stop the worker process now, instead of when the loader is collected. Iterating again starts another."""
        self._engine.close()

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
