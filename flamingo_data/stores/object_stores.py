"""Chooses the store for a location, and lists its files."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Callable, TypeVar

from flamingo_data.common.limits import Limits
from flamingo_data.errors import StoreError
from flamingo_data.stores.drivers import Store
from flamingo_data.stores.errors import NotFound, Refused, TransientError
from flamingo_data.stores.google import open_google
from flamingo_data.stores.hub import HubStore
from flamingo_data.stores.locations import has_wildcard, scheme_of
from flamingo_data.stores.retries import RetryPolicy, answered_stores
from flamingo_data.stores.s3 import S3Store
from flamingo_data.stores.streams import AccessDenied, changed_error

T = TypeVar("T")

_STORES: dict[str, Callable[..., Store]] = {
    "s3": S3Store,
    "s3a": S3Store,
    "gs": open_google,
    "gcs": open_google,
    "hf": HubStore,
}
_STEM = re.compile(r"[^*?\[]*")


def open_store(location: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> Store:
    return _STORES.get(scheme_of(location), Store)(location, limits, storage_options)


def list_shards(location: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The files that a glob matches or a folder holds, without hidden ones; or the location itself if it is a file.

    fsspec's own glob is not used, since it silently leaves out a folder whose listing fails.
    """
    from fsspec.utils import glob_translate

    store = open_store(location, limits, storage_options)
    path = _with_retries(store, lambda: store.path).rstrip("/")
    if not has_wildcard(path) and _with_retries(store, store.is_file):
        return [location]
    pattern = path if has_wildcard(path) else f"{path}/*"
    folder = _stem(pattern).rpartition("/")[0]
    matches = re.compile(glob_translate(pattern)).match
    names = filter(matches, _walk(store, folder, pattern[len(folder) :].lstrip("/").split("/"), is_known=False))
    # Listed names lack the scheme, and with some drivers the host.
    root, found, _ = location.rpartition(path)
    root = root if found else f"{scheme_of(location)}://"
    return sorted({root + name for name in names if name.rpartition("/")[2][:1] not in ("", ".")})


def list_folder(location: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> Iterator[tuple[str, bool]]:
    """The name of each entry, and whether it is a folder. Pages are fetched only as far as they are taken."""
    store, token = open_store(location, limits, storage_options), None
    folder = _with_retries(store, lambda: store.path).rstrip("/")
    while True:
        try:
            page = _with_retries(store, partial(store.page, folder, "", False, token), bool(token))
        except NotFound:
            return
        for paths, are_folders in (page.folders, True), (page.files, False):
            yield from ((name, are_folders) for path in paths if path != folder and (name := path.rpartition("/")[2]))
        if not (token := page.token):
            return


def _walk(store: Store, folder: str, parts: list[str], is_known: bool) -> Iterator[str]:
    """Yield the files below `folder` that match the glob's `parts`, and perhaps others.

    `is_known` says that a listing has shown the folder, so it must not be missing.
    """
    part, deep, token = parts[0], "**" in parts[0], None
    if len(parts) > 1 and not has_wildcard(part):
        yield from _walk(store, f"{folder}/{part}", parts[1:], is_known=False)
        return
    while True:
        try:
            page = _with_retries(store, partial(store.page, folder, _stem(part), deep, token), is_known or bool(token))
        except NotFound:
            return
        answered_stores.add(store.key)
        yield from page.files
        for below in page.folders:
            if deep or (len(parts) > 1 and fnmatchcase(below.rpartition("/")[2], part)):
                yield from _walk(store, below, ["**"] if deep else parts[1:], is_known=True)
        if not (token := page.token):
            return


def _with_retries(store: Store, request: Callable[[], T], is_known: bool = False) -> T:
    """Return `request()`, retrying transient errors. With `is_known`, "not found" is retried too."""
    policy = RetryPolicy(store.key, f"the listing of {store.label}", store.limits)
    while True:
        started = time.monotonic()
        try:
            return request()
        except Refused as error:
            raise AccessDenied(f"Cannot read {store.label}: {error}.") from None
        except NotFound:
            if not is_known:
                raise
            transient = TransientError("a folder is not found", final_error=changed_error(store.location))
        except TransientError as error:
            transient = error
        if not policy.wait(transient, time.monotonic() - started, threading.Event()):
            raise transient.final_error or StoreError(f"Cannot list {store.label}: {transient}. {policy.advice()}")


def _stem(pattern: str) -> str:
    """What comes before the first wildcard."""
    return str(_STEM.findall(pattern)[0])
