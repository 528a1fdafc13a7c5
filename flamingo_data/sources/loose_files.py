"""Images and videos that a row names by their paths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import unquote

from flamingo_data.errors import BadSample, ShardError
from flamingo_data.sources.media_root import MediaRoot, OutsidePath, file_name
from flamingo_data.stores.locations import label_of, scheme_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ReadContext

_LONGEST_NAME_BYTES, _LONGEST_PATH_BYTES = 255, 4096
# S3 and Google Cloud Storage allow 1,024 bytes after the bucket.
_LONGEST_KEY_BYTES = 1024


class LooseFiles(NamedTuple):
    """The origin of members whose addresses are locations. Each is fetched whole once a task wants it."""

    reading: ReadContext
    storage_options: Mapping[str, Any] | None
    #: The folders that the files must lie in, and those at which a relative path may start.
    root: MediaRoot | None = None
    starts: Sequence[str] = ()

    def address_of(self, path: str) -> str | OutsidePath | None:
        """For a path that a task finds inside a record. None if paths have no folder to start at, or it is a URL."""
        if not (self.root and self.starts) or "://" in (path := file_name(path)):
            return None
        return self.root.resolve(path, *self.starts)

    def fetch(self, location: str | OutsidePath) -> bytes:
        if isinstance(location, OutsidePath):
            raise location.error()
        if _is_too_long(location):  # Asked for it, a disk or a store would fail as if it were down.
            raise BadSample("missing_file", f"{label_of(location)[:200]}... is too long to be a file's name")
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


def _is_too_long(location: str) -> bool:
    if scheme_of(location) != "file":
        *_, key = unquote(location.partition("?")[0]).split("/", 3)
        return len(key.encode(errors="replace")) > _LONGEST_KEY_BYTES
    path = location.encode(errors="replace")
    return len(path) >= _LONGEST_PATH_BYTES or max(map(len, path.split(b"/"))) > _LONGEST_NAME_BYTES
