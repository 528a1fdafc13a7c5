"""Which samples an epoch takes of a source whose `repeat` has a fraction.

Each sample has a number, which no cut into blocks changes. With the fraction p/q, an epoch takes those for which
`(number + epoch) * p % q < p`. So it has that share of any run of numbers, and each sample comes again only when all
others have had their turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flamingo_data.common.randomness import permutation

# Numbers are shuffled within runs of so many samples. Otherwise half of alternating data would be all of one kind.
_RUN = 256


class Portion(NamedTuple):
    """The samples of one block that one epoch takes. It is stored with a slice, as a list."""

    numerator: int
    denominator: int
    #: Seeds the numbers, alike in all epochs.
    seed: int
    epoch: int
    #: The block's shard has so many samples, which have the numbers from `first_number` on.
    shard_samples: int
    first_number: int
    #: The samples of the shard that lie before the block.
    start: int

    def takes(self) -> Iterator[bool]:
        """For each sample of the block in turn, and for any beyond those that were counted."""
        run, within = divmod(self.start, _RUN)
        yield from self._of_run(run)[within:].tolist()
        for later in count(run + 1):
            yield from self._of_run(later).tolist()

    def size(self, samples: int) -> int:
        """How many it takes of the block's first `samples`."""
        return self._before(self.start + samples) - self._before(self.start)

    def _before(self, index: int) -> int:
        """How many it takes of the shard's samples before this one, plus a constant."""
        run, within = divmod(index, _RUN)
        in_whole_runs = (self.first_number + self.epoch + run * _RUN - 1) * self.numerator // self.denominator
        return in_whole_runs + (int(self._of_run(run)[:within].sum()) if within else 0)

    def _of_run(self, run: int) -> NDArray[np.bool_]:
        counted = min(max(self.shard_samples - run * _RUN, 0), _RUN)
        places = np.arange(_RUN)
        places[:counted] = permutation(counted, self.seed, self.first_number, run)
        first = (self.first_number + self.epoch + run * _RUN) % self.denominator
        return (first + places) * self.numerator % self.denominator < self.numerator
