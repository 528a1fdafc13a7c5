"""Shards in `s3://`, `gs://`, `hf://` and other stores that fsspec knows."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from typing import Any, Callable, TypeVar

from flamingo_data.errors import ConfigError, ShardError, StoreError
from flamingo_data.limits import MB, Limits
from flamingo_data.stores.drivers import fetch_range, import_driver, open_file_system
from flamingo_data.stores.locations import has_wildcard, label_of, redact, scheme_of
from flamingo_data.stores.streams import (
    AccessDenied,
    ObjectFacts,
    ReadContext,
    RetryingStream,
    TransientError,
    back_off,
    changed_error,
    retries_before_contact,
)

T = TypeVar("T")

_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|connection_string", re.IGNORECASE)
# Requests start small, because a resumed reader wants only the first bytes before it jumps.
_FIRST_BLOCK_BYTES = MB // 4
_LARGEST_BLOCK_BYTES = 8 * MB


class Store:
    """One location in an fsspec file system, with the driver's many exceptions sorted into ours."""

    def __init__(self, location: str, storage_options: Mapping[str, Any] | None) -> None:
        import_driver(location)
        options = {"use_listings_cache": False, **(storage_options or {})}
        self._label, self._secrets = label_of(location), list(_secrets(options))
        try:
            self.files = open_file_system(location, options)
            self.path: str = self.files._strip_protocol(location)
        except Exception as error:
            raise ConfigError(f"Cannot open {self._label}: {self._describe(error)}. Check storage_options.") from None

    def ask(self, request: Callable[[str], T], seconds: float | None) -> T:
        """Run `request(path)` with a time limit, which fsspec has no common way to set."""
        result: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                result.set_result(request(self.path))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not futures.wait([result], seconds).done:
            raise TransientError(f"no answer for {seconds:g} s")
        try:
            return result.result()
        except FileNotFoundError:
            raise
        except Exception as error:
            if _is_refusal(error):
                raise AccessDenied(
                    f"Cannot read {self._label}: {self._describe(error)}. Check the credentials and storage_options."
                ) from None
            raise TransientError(self._describe(error)) from None

    def _describe(self, error: Exception) -> str:
        text = f"{type(error).__name__}: {error}"
        for secret in self._secrets:
            text = text.replace(secret, "...")
        return " ".join(redact(text).split()).rstrip(".")


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > len("anon") and _SECRET_OPTION.search(str(name)):
            yield value


def _is_refusal(error: Exception) -> bool:
    status = getattr(error, "code", None) or getattr(getattr(error, "response", None), "status_code", None)
    if status == 401 and "Invalid Credentials" in str(error):  # Google's word for an expired token, which is renewed.
        return False
    return (
        isinstance(error, (PermissionError, TypeError))
        or status in (401, 403)
        or "Credential" in type(error).__name__
        or str(error).startswith("Forbidden")  # gcsfs
    )


def list_shards(location: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The shards that a glob matches or a folder holds."""
    store, attempt = Store(location, storage_options), 0
    while True:
        try:
            return _list_once(store, location)
        except TransientError as fault:
            if attempt >= retries_before_contact(limits):
                raise StoreError(
                    f"Cannot list {label_of(location)}: {fault}. Check the address and the store."
                ) from None
        time.sleep(back_off(attempt))
        attempt += 1


def _list_once(store: Store, location: str) -> list[str]:
    is_folder = not has_wildcard(store.path)
    try:
        # No time limit, since a large folder rightly takes minutes. The driver has its own for each request.
        if is_folder and store.ask(store.files.isfile, None):
            return [location]
        names = store.ask(lambda path: store.files.glob(f"{path.rstrip('/')}/*" if is_folder else path), None)
    except FileNotFoundError:
        return []
    # Listed names lack the scheme, and with some drivers the host.
    root, found, _ = location.rpartition(store.path.rstrip("/"))
    root = root if found else f"{scheme_of(location)}://"
    return sorted(root + name for name in names if not name.rpartition("/")[2].startswith("."))


class ObjectStream(RetryingStream):
    def __init__(self, location: str, reading: ReadContext, facts: ObjectFacts | None, store: Store) -> None:
        super().__init__(location, reading, facts)
        self._object, self._size = store, self.facts.size
        self._block, self._block_offset = b"", 0
        self._block_bytes = _FIRST_BLOCK_BYTES if self._reads_ahead else 2 * _LARGEST_BLOCK_BYTES

    def size(self) -> int | None:
        if not self.facts.version:
            self._next_piece(0)
        return self.facts.size

    def _skip_to(self, offset: int) -> None:
        self.position = offset

    def _try_piece(self, most: int) -> bytes:
        if self._size is None:
            self._size = self._checked_size()
        start = self.position
        if not 0 <= start - self._block_offset < len(self._block):
            end = min(start + self._block_bytes, self._size if self._reads_ahead else min(start + most, self._size))
            if start >= end or not most:
                return b""
            self._block, self._block_offset = self._fetch_block(start, end)
            self._block_bytes = max(self._block_bytes, min(4 * self._block_bytes, _LARGEST_BLOCK_BYTES))
        return self._block[start - self._block_offset : start - self._block_offset + most]

    def _fetch_block(self, start: int, end: int) -> tuple[bytes, int]:
        block, version = self._ask(lambda path: fetch_range(self._object.files, path, start, end))
        self.reading.bytes_fetched += len(block)
        known = dict(zip(_VERSION_FIELDS, self.facts.version))
        if not any(value and value == known[name] for name, value in version.items()):
            self._checked_size()  # Asked afterwards, so that no byte of another version is ever used.
        if len(block) == end - start:
            return block, start
        if len(block) != self._size:
            raise TransientError(f"asked for {end - start} bytes and got {len(block)}")
        self.facts.size = None  # The server ignored the range.
        return block, 0

    def _checked_size(self) -> int:
        info, is_new = self._ask(self._object.files.info), not self.facts.version
        self._note_contact()
        if is_new:
            self.facts.size = int(info["size"])
        self._check_version(*map(info.get, _VERSION_FIELDS))
        return int(info["size"])

    def _ask(self, request: Callable[[str], T]) -> T:
        self.reading.requests += 1
        try:
            return self._object.ask(request, self.reading.limits.stall_seconds)
        except FileNotFoundError:
            missing = ShardError("missing", "there is no such object")
            raise changed_error(self.location) if self.facts.version else missing from None

    def close(self) -> None:
        """After a fault, look at the object again, and ask for little in case the link is merely slow."""
        self._size, self._block_bytes = None, _FIRST_BLOCK_BYTES
