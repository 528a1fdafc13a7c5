"""Shards in `gs://`. gcsfs finds the credentials and the addresses, and the requests are plain HTTP.

gcsfs's own requests retry unseen, and by default use gRPC, which crashes in a forked process.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.stores import connections
from flamingo_data.stores.connections import Response
from flamingo_data.stores.drivers import CHECK_CREDENTIALS, ListingPage, SharedStore, Store
from flamingo_data.stores.errors import NotFound, TransientError, check_open_files, error_for_status
from flamingo_data.stores.http import HttpStream
from flamingo_data.stores.streams import ObjectFacts, ReadContext, RetryingStream

_ZONAL_HINT = "A zonal bucket needs storage_options: {zonal: true}"
# Plain HTTP honours proxy variables and has time limits of its own.
_HONOURED_SESSION_OPTIONS = {"trust_env", "timeout"}
_LISTED_FIELDS = "items(name),prefixes,nextPageToken"

# Differs from the current id only in a forked process, since a spawned one imports this module again.
_IMPORTED_BY = os.getpid()


def open_google(location: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> Store:
    """The store for a `gs://` location: plain HTTP, or gcsfs's own requests for a zonal bucket."""
    options = dict(storage_options or {})
    if not options.pop("zonal", False):
        return GoogleStore(location, limits, options)
    if os.getpid() != _IMPORTED_BY:
        raise ConfigError("A zonal bucket is read with gRPC, which does not survive a fork. Set start_method: spawn.")
    return Store(location, limits, options)


class GoogleStore(SharedStore):
    def _connect(self, options: dict[str, Any]) -> Any:
        from gcsfs.core import GCSFileSystem  # The class without gRPC.

        return GCSFileSystem(**options)

    def open(self, reading: ReadContext, facts: ObjectFacts | None) -> RetryingStream:
        if self._has_own_session():
            return super().open(reading, facts)
        return _GoogleStream(self, reading, facts)

    def is_file(self) -> bool:
        if self._has_own_session():
            return super().is_file()
        bucket, _, name = self.path.partition("/")
        try:
            return name[-1:] not in ("", "/") and bool(self._get(f"b/{bucket}/o/{quote(name, safe='')}", fields="name"))
        except NotFound:
            return False

    def page(self, folder: str, stem: str, deep: bool, token: str | None) -> ListingPage:
        if self._has_own_session():
            return super().page(folder, stem, deep, token)
        bucket, _, prefix = f"{folder}/{stem}".partition("/")
        delimiter = "" if deep else "/"
        answer = self._get(f"b/{bucket}/o", prefix=prefix, delimiter=delimiter, pageToken=token, fields=_LISTED_FIELDS)
        return ListingPage(
            [f"{bucket}/{entry['name']}" for entry in answer.get("items", [])],
            [f"{bucket}/{name[:-1]}" for name in answer.get("prefixes", [])],
            answer.get("nextPageToken"),
        )

    def _get(self, resource: str, **query: str | None) -> Any:
        given = {name: value for name, value in query.items() if value}
        url, credentials = self.authorized(f"{self.files.base}{resource}?{urlencode(given)}")
        with connections.translating_errors(self.label):
            response, _ = connections.get(url, {}, credentials, self.limits)
            if response.status >= 300:
                raise self.error_for_response(response, connections.finish(response))
            body = response.read()
        try:
            return json.loads(body)
        except ValueError:
            raise TransientError("the answer is not JSON") from None

    def authorized(self, url: str) -> tuple[str, dict[str, str]]:
        """Return the URL with the paying project added, and the headers that hold credentials."""
        files, headers = self.files, dict[str, str]()
        try:
            files.credentials.apply(headers)
        except Exception as error:
            check_open_files(error, self.label)
            raise TransientError(f"the credentials cannot be refreshed ({self.describe(error)})") from None
        payer = files.project if files.requester_pays is True else files.requester_pays
        return f"{url}&userProject={quote(payer)}" if payer else url, headers

    def error_for_response(self, response: Response, body: bytes) -> Exception:
        text = f"HTTP {response.status}"
        with suppress(ValueError, LookupError, TypeError):
            text += f": {self.describe(json.loads(body)['error']['message'])}"
        if response.status == 401 and b"Invalid Credentials" in body:  # Google's word for an expired token.
            return TransientError(text)
        fix = f"{CHECK_CREDENTIALS}. {_ZONAL_HINT}" if response.status == 400 else CHECK_CREDENTIALS
        return error_for_status(response.status, text, response.headers, fix)

    def _has_own_session(self) -> bool:
        """Whether the user set a client certificate or session options, which only gcsfs's own requests honour."""
        has_certificate = os.environ.get("GOOGLE_API_USE_CLIENT_CERTIFICATE", "").lower() == "true"
        return has_certificate or not _HONOURED_SESSION_OPTIONS.issuperset(self.options.get("session_kwargs") or ())


class _GoogleStream(HttpStream):
    _renews_credentials = True

    def __init__(self, store: GoogleStore, reading: ReadContext, facts: ObjectFacts | None) -> None:
        super().__init__(store.location, reading, facts, store.key)
        self._store = store

    def _address(self) -> tuple[str, dict[str, str]]:
        return self._store.authorized(self._store.files.url(self._store.path))

    def _translated(self, response: Response, body: bytes) -> Exception:
        return self._store.error_for_response(response, body)
