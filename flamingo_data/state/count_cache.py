"""Caches the shards' sample counts on this machine, so that the next job need not read the shards to count them.

It only saves time: if a cache file is missing or damaged, the shards are counted again.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from flamingo_data.common.digests import digest
from flamingo_data.common.files import atomic_write

logger = logging.getLogger("flamingo_data")

FOLDER_VARIABLE = "FLAMINGO_DATA_COUNTS"
_FORMAT = 1
_MOST_FILES = 1000
# Besides those of the latest job: other shards of the folder, other cuts, and versions that are gone.
_MOST_EARLIER_SHARDS = 20_000


class CountCache:
    """One file for each folder of shards. It maps the digest of a shard's version and cut to its blocks' counts."""

    def __init__(self, first_shard: str) -> None:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or f"{caches}/flamingo_data/counts")
        self._path = Path(folder, f"{digest(first_shard.rpartition('/')[0], 16)}.counts")

    def read(self) -> dict[str, Sequence[int]]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self._path.read_bytes())
            if stored["format"] == _FORMAT and stored["digest"] == digest(stored["counts"]):
                return dict(stored["counts"])
        return {}

    def add(self, counts: Mapping[str, list[int]]) -> None:
        earlier = self.read()
        if all(earlier.get(key) == own for key, own in counts.items()):
            return
        others = ((key, own) for key, own in earlier.items() if key not in counts)
        merged = {**counts, **dict(islice(others, _MOST_EARLIER_SHARDS))}
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(json.dumps({"format": _FORMAT, "digest": digest(merged), "counts": merged}).encode())
        except OSError as error:
            logger.warning(
                f"Cannot keep the shards' counts in {self._path.parent}: {error.strerror}. The next job will count "
                f"again. Set {FOLDER_VARIABLE} to a folder that can be written."
            )
            return
        with suppress(OSError):  # Other ranks are tidying too.
            for old in sorted(self._path.parent.glob("*.counts"), key=os.path.getmtime)[:-_MOST_FILES]:
                old.unlink()
