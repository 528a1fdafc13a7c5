"""Chooses the shards whose commands show whether a pipe's store is up.

An exit status does not tell a missing shard from a store that is down. Running another shard's command does.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from flamingo_data.stores.locations import PIPE

_MOST_UNTRIED = 5


class HealthChecks:
    """The locations of one source's shards, and which of their commands have produced output."""

    def __init__(self, locations: Sequence[str]) -> None:
        self.locations, self.worked = locations, set[str]()

    def commands_for(self, location: str) -> list[str]:
        """The locations to try when `location` produces nothing. That may be itself, if it has worked before."""
        if self.worked:  # A source may name several stores, and the most similar command goes to the same one.
            return [max(self.worked.copy(), key=lambda other: len(os.path.commonprefix([location, other])))]  # noqa: RUF071
        last = len(self.locations) - 1
        spread = dict.fromkeys(self.locations[last * step // (_MOST_UNTRIED - 1)] for step in range(_MOST_UNTRIED))
        if not all(other.startswith(PIPE) for other in spread):
            return []
        return [other for other in spread if other != location]
