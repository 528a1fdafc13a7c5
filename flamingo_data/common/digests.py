"""Short fingerprints that tell whether an input has changed since a stored result was made from it."""

from __future__ import annotations

import os
from hashlib import blake2b

_BLOCK_BYTES = 16 * 1024
_BLOCKS = 64


def digest(plain_data: object, size: int = 8) -> str:
    return blake2b(ascii(plain_data).encode(), digest_size=size).hexdigest()


def sampled_digest(path: str | os.PathLike[str]) -> str:
    """Covers a file's size and a megabyte spread evenly over it, so it is quick at any size and survives a copy."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        state = blake2b(str(size).encode(), digest_size=8)
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            state.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    return state.hexdigest()
