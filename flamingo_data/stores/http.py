"""Shards behind `http://` and `https://`, and the base for stores that send their bytes that way."""

from __future__ import annotations

import base64
import re
from collections.abc import Hashable
from urllib.parse import unquote, urlsplit

from flamingo_data.common.limits import MB
from flamingo_data.errors import StoreError
from flamingo_data.stores import connections
from flamingo_data.stores.connections import Response, origin_of
from flamingo_data.stores.errors import Busy, TransientError, error_for_status
from flamingo_data.stores.streams import ObjectFacts, ReadContext, RetryingStream, changed_error

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
_WORTH_RECONNECTING_BYTES = 2 * MB
_VERSION_HEADERS = ("x-goog-generation", "ETag", "Last-Modified")


class HttpStream(RetryingStream):
    """Reads an object with range requests. If the server ignores ranges, it reads from the start and discards."""

    def __init__(
        self, location: str, reading: ReadContext, facts: ObjectFacts | None = None, store: Hashable = None
    ) -> None:
        super().__init__(location, reading, facts, store=store)
        self._response: Response | None = None
        self._response_position, self._honours_ranges = 0, True
        #: None asks for all the rest.
        self._wanted_end: int | None = None
        self._size = self.facts.size

    def size(self) -> int | None:
        # A signed URL allows no HEAD, and only a range shows whether ranges are honoured.
        if not self.facts.version and not self._read(0, 1, end=1) and self.failure:
            raise self.failure
        return self.facts.size

    def read(self, offset: int, size: int) -> bytes:
        return self._read(offset, size, end=None if self._reads_ahead else offset + size)

    def _read(self, offset: int, size: int, end: int | None) -> bytes:
        self._wanted_end = end
        is_far = not self._response or offset - self.position > _WORTH_RECONNECTING_BYTES
        if offset < self.position or (self._honours_ranges and (end is not None or (is_far and self._size))):
            self.close()
            self.position = offset
        return super().read(offset, size)

    def _try_piece(self, most: int) -> bytes:
        if self._size is not None and self.position >= self._size:
            return b""
        with connections.translating_errors(self.label):
            response = self._response or self._connect()
            while response and self._response_position < self.position:  # The server ignored Range.
                if not self._receive(response, min(MB, self.position - self._response_position)):
                    raise TransientError("the response ended early")
            return self._receive(response, min(most, MB)) if response else b""

    def _receive(self, response: Response, most: int) -> bytes:
        piece = response.read1(most)
        self._response_position += len(piece)
        self.reading.bytes_fetched += len(piece)
        if not piece and self._size is not None and self._response_position < self._size:
            raise TransientError("the connection closed early")
        if response.length_remaining == 0:
            self.close()
        return piece

    def _connect(self) -> Response | None:
        """Return the response from `position` or before, or None if the object ends there."""
        redirect, last = self.facts.redirect, "" if self._wanted_end is None else self._wanted_end - 1
        url, credentials = (redirect, {}) if redirect else self._address()
        self.reading.requests += 1
        wanted = {"Range": f"bytes={self.position}-{last}"}
        response, final_url = connections.get(url, wanted, credentials, self.reading.limits, self.facts.is_direct)
        if response.status < 300:
            self._accept(response)
            if origin_of(final_url) != origin_of(url):
                self.facts.redirect, self.facts.is_direct = final_url, False  # Spares the hub's rate limit.
            elif not redirect:
                self.facts.is_direct = True
            return response
        body = connections.finish(response)
        if response.status == 416:
            if self._size is not None:
                raise changed_error(self.location)
            if not self.position:
                self._check_version(0, None)
                self._size = self.facts.size = 0
            return None
        if response.status < 400:
            raise StoreError(
                f"Cannot read {self.label}: its redirects (HTTP {response.status}) lead to no file. Check the address."
            )
        error = self._translated(response, body)
        if redirect and not isinstance(error, Busy):  # Its signature may have expired.
            self.facts.redirect = None
            return self._connect()
        raise error

    def _accept(self, response: Response) -> None:
        self._response, headers = response, response.headers
        span = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        text = span[2] if span else headers.get("Content-Length", "")
        self._response_position, self._honours_ranges = int(span[1]) if span else 0, bool(span)
        if self._response_position > self.position:
            raise TransientError("the server sent another range than the one asked for")
        size = int(text) if text.isdecimal() else None
        if span and not self.facts.version:
            self.facts.size = size
        self._check_version(size, next(filter(None, map(headers.get, _VERSION_HEADERS)), None))
        self._size = self._size if size is None else size

    def _address(self) -> tuple[str, dict[str, str]]:
        """The URL to ask, and the headers that hold credentials."""
        parts = urlsplit(self.location)
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        if parts.username is None:
            return url, {}
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
        return url, {"Authorization": f"Basic {login.decode()}"}

    def _translated(self, response: Response, body: bytes) -> Exception:
        fix = "Check the credentials, and that a signed URL has not expired"
        return error_for_status(response.status, f"HTTP {response.status}", response.headers, fix)

    def close(self) -> None:
        if self._response:
            connections.release(self._response)
        self._response = None
