"""Keyed randomness: every draw is a hash of where it is made, so it needs no generator and no state.

Saved positions depend on these functions. They must give the same values in every release.
"""

from __future__ import annotations

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray


def hash64(*key: object) -> int:
    text = "/".join(map(str, key))
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def uniform(*key: object) -> float:
    """A number in [0, 1)."""
    return (hash64(*key) >> 11) / (1 << 53)


def permutation(size: int, *key: object) -> NDArray[np.intp]:
    # SplitMix64, because NumPy's own generators may change between its releases.
    bits = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(hash64(*key))
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(bits ^ (bits >> np.uint64(31)))
