"""Keyed randomness: every draw is a hash of where it is made, so it needs no generator and no state.

Saved positions depend on these functions. They must give the same values in every release.
"""

from __future__ import annotations

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

_LOW_64_BITS = (1 << 64) - 1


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


def permuted(index: int, size: int, *key: object) -> int:
    """Where a permutation of `range(size)` sends `index`. It is computed and never stored, so `size` may be huge."""
    half, seed = (max(size - 1, 3).bit_length() + 1) // 2, hash64(*key)
    mask = (1 << half) - 1
    while True:  # A Feistel network permutes a power of four. Applied again and again, it comes back into range.
        left, right = index >> half, index & mask
        for step in range(1, 9):
            bits = (seed + step * 0x9E3779B97F4A7C15 ^ right) * 0xBF58476D1CE4E5B9 & _LOW_64_BITS
            bits = (bits ^ bits >> 29) * 0x94D049BB133111EB & _LOW_64_BITS
            left, right = right, left ^ (bits >> 32 & mask)
        if (index := left << half | right) < size:
            return index
