"""A command's exit status does not tell a shard that is not there from a store that is down. Another shard does."""

from __future__ import annotations

import os
from collections.abc import Sequence

from flamingo_data.stores.locations import PIPE

_MOST_UNTRIED = 5


class HealthChecks:
    """The shards of one source, and which of their commands have given bytes."""

    def __init__(self, locations: Sequence[str]) -> None:
        self.locations, self.worked = locations, set[str]()

    def commands_for(self, location: str) -> list[str]:
        """The commands to try when `location` gives no byte. It is its own witness if it has worked."""
        if self.worked:  # A source may name several stores, and the most similar command goes to the same one.
            return [max(self.worked.copy(), key=lambda other: len(os.path.commonprefix([location, other])))]  # noqa: RUF071
        last = len(self.locations) - 1
        spread = dict.fromkeys(self.locations[last * step // (_MOST_UNTRIED - 1)] for step in range(_MOST_UNTRIED))
        if not all(other.startswith(PIPE) for other in spread):
            return []
        return [other for other in spread if other != location]
