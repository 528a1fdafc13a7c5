"""Images and videos that a row names by their paths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from flamingo_data.errors import BadSample, ShardError
from flamingo_data.sources.media_root import MediaRoot, OutsidePath, file_name
from flamingo_data.stores.locations import label_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ReadContext


class LooseFiles(NamedTuple):
    """The origin of members whose addresses are locations. Each is fetched whole once a task wants it."""

    reading: ReadContext
    storage_options: Mapping[str, Any] | None
    #: The folders that the files must lie in, and those at which a relative path may start.
    root: MediaRoot | None = None
    starts: Sequence[str] = ()

    def address_of(self, path: str) -> str | OutsidePath | None:
        """For a path that a task finds inside a record. None if paths have no folder to start at, or it is a URL."""
        if not (self.root and self.starts) or "://" in path:
            return None
        return self.root.resolve(file_name(path), *self.starts)

    def fetch(self, location: str | OutsidePath) -> bytes:
        if isinstance(location, OutsidePath):
            raise location.error()
        limits = self.reading.limits
        try:
            with closing(open_bytes(location, self.reading, self.storage_options)) as source:
                data = source.read(0, limits.member_bytes + 1)
                if source.failure:
                    raise source.failure
        except ShardError as error:
            raise BadSample("missing_file", f"{label_of(location)}: {error.detail}") from None
        if len(data) > limits.member_bytes:
            raise BadSample("member_too_large", limits.exceeded("member_bytes", f"{label_of(location)} is large"))
        return data
