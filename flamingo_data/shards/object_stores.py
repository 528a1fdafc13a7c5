"""Shards in `s3://`, `gs://`, `hf://` and other stores that fsspec knows."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from concurrent import futures
from typing import Any, Callable, TypeVar

from flamingo_data import checks
from flamingo_data.errors import ConfigError, ShardError, StoreError
from flamingo_data.limits import MB
from flamingo_data.shards.locations import TAR_SUFFIXES, label_of, redact, scheme_of
from flamingo_data.shards.streams import PassingFault, Reading, RetryingStream, changed_error

T = TypeVar("T")

_DRIVERS = {
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "hf": ("huggingface_hub", "hf"),
}
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime")
# Requests start small, because a resumed reader wants only the first bytes before it jumps.
_FIRST_BLOCK_BYTES = MB // 4
_LARGEST_BLOCK_BYTES = 8 * MB


def open_store(location: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """Return the fsspec file system of `location`, and the path within it."""
    scheme = scheme_of(location)
    module, extra = _DRIVERS.get(scheme, ("fsspec", "all"))
    checks.import_extra(module, extra, f"Reading {scheme}:// shards")
    fsspec = checks.import_extra("fsspec", extra, f"Reading {scheme}:// shards")
    try:
        return fsspec.core.url_to_fs(location, **{"use_listings_cache": False, **(storage_options or {})})
    except (ImportError, TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot open {label_of(location)}: {redact(str(error))}. Check the scheme and storage_options."
        ) from None


def list_shards(location: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The shards that a glob matches or a folder holds."""
    store, path = open_store(location, storage_options)
    try:
        if not any(wildcard in path for wildcard in "*?["):
            if store.isfile(path):
                return [location]
            path = f"{path.rstrip('/')}/*"
        names = store.glob(path)
    except Exception as error:  # Each driver has exceptions of its own.
        raise StoreError(
            f"Cannot list {label_of(location)}: {redact(str(error))}. Check the address and the credentials."
        ) from None
    wanted = (name for name in names if not path.endswith("*") or name.lower().endswith(TAR_SUFFIXES))
    return sorted(f"{scheme_of(location)}://{name}" for name in wanted if not name.rpartition("/")[2].startswith("."))


class ObjectStream(RetryingStream):
    def __init__(self, location: str, reading: Reading, storage_options: Mapping[str, Any] | None) -> None:
        super().__init__(location, reading)
        self._files, self._path = open_store(location, storage_options)
        self._size: int | None = None
        self._block, self._block_offset = b"", 0
        self._block_bytes = _FIRST_BLOCK_BYTES

    def _skip_to(self, offset: int) -> None:
        self.position = offset

    def _try_piece(self, most: int) -> bytes:
        if self.position >= self._block_offset + len(self._block):
            self._block, self._block_offset = self._fetch_block(), self.position
            self._block_bytes = min(4 * self._block_bytes, _LARGEST_BLOCK_BYTES)
        start = self.position - self._block_offset
        return self._block[start : start + most]

    def _fetch_block(self) -> bytes:
        if self._size is None:
            self._size = self._checked_size()
        start, end = self.position, min(self.position + self._block_bytes, self._size)
        if start >= end:
            return b""
        block = self._call(lambda: self._files.cat_file(self._path, start=start, end=end))
        self._checked_size()  # Asked afterwards, so that no byte of another version is ever used.
        if len(block) == self._size:  # The server may have ignored the range.
            return block[start:end]
        if len(block) != end - start:
            raise PassingFault(f"asked for {end - start} bytes and got {len(block)}")
        return block

    def _checked_size(self) -> int:
        info = self._call(lambda: self._files.info(self._path))
        self._note_contact()
        self._check_version([info.get(field) for field in _VERSION_FIELDS])
        return int(info["size"])

    def _call(self, request: Callable[[], T]) -> T:
        """Run `request` with a time limit, which fsspec has no common way to set."""
        result: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                result.set_result(request())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        seconds = self.reading.limits.stall_seconds
        if not futures.wait([result], seconds).done:
            raise PassingFault(f"no answer for {seconds:g} s")
        try:
            return result.result()
        except FileNotFoundError:
            missing = ShardError("missing", "there is no such object")
            raise changed_error(self.location) if self._version else missing from None
        except Exception as error:
            if isinstance(error, (PermissionError, TypeError)) or "Credential" in type(error).__name__:
                raise StoreError(
                    f"Cannot read {label_of(self.location)}: {redact(str(error))}. "
                    "Check the credentials and storage_options."
                ) from None
            raise PassingFault(f"{type(error).__name__}: {error}") from None

    def close(self) -> None:
        """Each block is a request of its own."""
