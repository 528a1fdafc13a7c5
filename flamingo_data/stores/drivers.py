"""Any store that fsspec supports, with its driver's exceptions translated into ours."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Callable, NamedTuple, TypeVar

from flamingo_data.common import checks
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, FlamingoDataError
from flamingo_data.stores.blocks import BlockStream
from flamingo_data.stores.deadlines import call_with_timeout
from flamingo_data.stores.errors import NotFound, Refused, TransientError, causes, check_open_files, error_for_status
from flamingo_data.stores.locations import label_of, redact, root_of, scheme_of
from flamingo_data.stores.per_process import PerProcess
from flamingo_data.stores.retries import answered_stores
from flamingo_data.stores.streams import ObjectFacts, ReadContext, RetryingStream

T = TypeVar("T")

CHECK_CREDENTIALS = "Check the credentials and storage_options"
_DRIVERS = {
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "hf": ("huggingface_hub", "hf"),
}
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|connection_string", re.IGNORECASE)

_clients = PerProcess[Any]()


def import_driver(location: str) -> Any:
    """Return fsspec's class for this kind of location."""
    scheme = scheme_of(location)
    module, extra = _DRIVERS.get(scheme, ("fsspec", "all"))
    checks.import_extra(module, extra, f"Reading {scheme}:// shards")
    fsspec = checks.import_extra("fsspec", extra, f"Reading {scheme}:// shards")
    try:
        return fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"Cannot open {label_of(location)}: {error}. Check the scheme.") from None


class ListingPage(NamedTuple):
    """One page of a folder's listing, in the driver's paths. `token` fetches the next page, if there is one."""

    files: list[str]
    folders: list[str]
    token: str | None = None


class _StoreKey(NamedTuple):
    root: str
    options: str


class Store:
    """One location in an fsspec store. Each request is tried once, and raises the errors of `stores/errors.py`."""

    def __init__(self, location: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> None:
        self.location, self.label, self.limits = location, label_of(location), limits
        self.driver = import_driver(location)
        self.options = {"use_listings_cache": False, **(storage_options or {})}
        #: Identifies the store: its server or bucket, and the options.
        self.key = _StoreKey(root_of(location), repr(self.options))
        # fsspec takes `::` for a chain of file systems, which a name from a listing must not choose.
        self._url = location.partition("::")[0]

    @cached_property
    def path(self) -> str:
        return str(self.files._strip_protocol(self.location))

    @property
    def files(self) -> Any:
        """The fsspec file system."""
        try:
            return self._files()
        except Exception as error:
            check_open_files(error, self.label)
            # It worked before, so the options are right and credentials are missing for now.
            if self.key in answered_stores:
                raise TransientError(self.describe(error)) from None
            raise ConfigError(f"Cannot open {self.label}: {self.describe(error)}. Check storage_options.") from None

    def _files(self) -> Any:
        import fsspec

        files, _ = fsspec.core.url_to_fs(self._url, **self.options)
        return files

    def open(self, reading: ReadContext, facts: ObjectFacts | None) -> RetryingStream:
        return BlockStream(self, reading, facts)

    def stat(self) -> tuple[Any, ...]:
        """The object's size, followed by whatever shows a change of its bytes, such as an ETag."""
        info = self.ask(self.files.info)
        return int(info["size"]), *map(info.get, _VERSION_FIELDS)

    def is_file(self) -> bool:
        try:  # The driver's own `isfile` takes any error for a no.
            return bool(self.ask(self.files.info)["type"] == "file")
        except NotFound:
            return False

    def fetch(self, start: int, end: int) -> tuple[bytes, str | None]:
        """The bytes from `start` to `end`, and the object's ETag if the response has one."""
        files = self.files
        return self.ask(lambda path: files.cat_file(path, start=start, end=end)), None

    def page(self, folder: str, stem: str, deep: bool, token: str | None) -> ListingPage:
        """List a folder.

        The page has all entries whose names start with `stem`, and may have others. If `deep`, it may also hold the
        files of subfolders.
        """
        return self._listing(folder)

    def _listing(self, folder: str, **options: Any) -> ListingPage:
        files = self.files
        # A large folder rightly takes minutes.
        entries = self.ask(lambda _: files.ls(folder, detail=True, **options), self.limits.outage_seconds)
        names = [(entry["name"].rstrip("/"), entry["type"] == "directory") for entry in entries]
        return ListingPage(
            [name for name, is_folder in names if not is_folder],
            [name for name, is_folder in names if is_folder and name != folder],
        )

    def ask(self, request: Callable[[str], T], seconds: float | None = None) -> T:
        """Call `request` with this location's path, under a time limit and with its errors translated."""
        path = self.path
        with self.translating_errors():
            return call_with_timeout(seconds or self.limits.stall_seconds, lambda: request(path))

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (TransientError, FlamingoDataError):
            raise
        except Exception as error:
            check_open_files(error, self.label)
            raise self._translated(error) from None

    def _translated(self, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError):
            return NotFound("there is no such object")
        for cause in causes(error):
            answer = getattr(cause, "response", None)
            answer = cause if answer is None else answer
            status = getattr(answer, "status_code", None) or getattr(answer, "status", None)
            if isinstance(status, int) and status >= 400:
                return error_for_status(
                    status, self.describe(error), getattr(answer, "headers", None) or {}, CHECK_CREDENTIALS
                )
        if isinstance(error, (PermissionError, TypeError)) or str(error).startswith("Forbidden"):
            return Refused(f"{self.describe(error)}. {CHECK_CREDENTIALS}")
        return TransientError(self.describe(error))

    def describe(self, error: Exception | str) -> str:
        """The error as one line, without secrets."""
        text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
        for secret in _secrets(self.options):
            text = text.replace(secret, "...")
        return " ".join(redact(text).split()).rstrip(".")


class SharedStore(Store):
    """A store whose client we create, and share among all threads and buckets that have the same options."""

    def _connect(self, options: dict[str, Any]) -> Any:
        return self.driver(**options)

    def _files(self) -> Any:
        return _clients.get(self._client_key, self._new_client)

    def _new_client(self) -> Any:
        import fsspec

        options = {**self._url_options, **fsspec.config.apply_config(self.driver, self.options)}
        return self._connect({**options, "skip_instance_cache": True})

    def renew_client(self) -> None:
        """Drop the client, so that the next request looks up the credentials again."""
        _clients.discard(self._client_key)

    @cached_property
    def _url_options(self) -> dict[str, Any]:
        return dict(self.driver._get_kwargs_from_urls(self._url))

    @cached_property
    def _client_key(self) -> tuple[object, ...]:
        return type(self), self.key.options, repr(self._url_options)


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > len("anon") and _SECRET_OPTION.search(str(name)):
            yield value
