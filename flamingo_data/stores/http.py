"""Shards behind `http://` and `https://`."""

from __future__ import annotations

import base64
import functools
import re
import ssl
import urllib.error
import urllib.request
from http.client import HTTPException, HTTPResponse, InvalidURL
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from flamingo_data.errors import FlamingoDataError, ShardError, StoreError
from flamingo_data.limits import MB
from flamingo_data.stores.locations import label_of
from flamingo_data.stores.streams import AccessDenied, RetryingStream, TransientError, changed_error

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
_WORTH_RECONNECTING_BYTES = 2 * MB
_URL_PUNCTUATION = "%/:=&?~+!$,;'@()*[]"


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Credentials follow a redirect within a server, and no other."""

    http_error_308 = urllib.request.HTTPRedirectHandler.http_error_302  # Python knows 308 from 3.11 on.

    def redirect_request(self, request: Any, body: Any, code: int, message: str, headers: Any, url: str) -> Any:
        if not url.startswith(("http://", "https://")):
            return None
        following = urllib.request.Request(url, headers=request.headers)
        if urlsplit(url)[:2] == urlsplit(request.full_url)[:2]:
            following.unredirected_hdrs.update(request.unredirected_hdrs)
        return following


@functools.cache
def _opener() -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(_Redirects)


class HttpStream(RetryingStream):
    _response: HTTPResponse | None = None
    _response_position = _wanted_end = 0
    _size: int | None = None
    _honours_ranges = True

    def size(self) -> int | None:
        if not self.facts.version and not self.read(0, 1) and self.failure:
            raise self.failure
        return self.facts.size

    def read(self, offset: int, size: int) -> bytes:
        self._wanted_end = offset + size
        if offset < self.position or (self._honours_ranges and not self._reads_ahead):
            self.close()
            self.position = offset
        elif offset - self.position > _WORTH_RECONNECTING_BYTES and self._honours_ranges and self._size:
            self.close()
            self.position = min(offset, self._size)
        return super().read(offset, size)

    def _try_piece(self, most: int) -> bytes:
        if (size := self._size or self.facts.size) is not None and self.position >= size:
            return b""
        try:
            response = self._response or self._connect()
            while response and self._response_position < self.position:  # The server ignored Range.
                if not self._receive(response, min(MB, self.position - self._response_position)):
                    raise TransientError("the response ended early")
            return self._receive(response, min(most, MB)) if response else b""
        except StoreError:
            raise
        except (OSError, HTTPException) as error:
            raise TransientError(str(getattr(error, "reason", error)) or type(error).__name__) from None

    def _receive(self, response: HTTPResponse, most: int) -> bytes:
        piece = response.read1(most)
        self._response_position += len(piece)
        self.reading.bytes_fetched += len(piece)
        if not piece and self._size is not None and self._response_position < self._size:
            raise TransientError("the connection closed early")
        return piece

    def _connect(self) -> HTTPResponse | None:
        """Return the response from `position` or before, or None if the object ends there."""
        redirect = self.facts.redirect
        self.reading.requests += 1
        try:
            request = self._request(redirect, None) if redirect else self._request(*self._address())
            response = _opener().open(request, timeout=self.reading.limits.stall_seconds)
        except urllib.error.HTTPError as error:
            error.close()
            self._note_contact()
            if redirect and error.code < 500:  # Its signature may have expired.
                self.facts.redirect = None
                return self._connect()
            if error.code == 416 and self._size is None and self.facts.size is None:
                if not self.position:
                    self.facts.size = 0
                return None
            raise self._error_for(error.code) from None
        except urllib.error.URLError as error:
            if isinstance(error.reason, ssl.SSLCertVerificationError):
                raise self._refusal(f"{error.reason.verify_message}. Point SSL_CERT_FILE at its authority") from None
            raise
        except FlamingoDataError:
            raise
        except (InvalidURL, ValueError):
            raise self._refusal(
                "it is not a valid URL. Check the host and the port, and percent-encode a password"
            ) from None
        self._note_contact()
        self._response, headers = response, response.headers
        span = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        size = span[2] if span else headers.get("Content-Length", "")
        self._response_position = int(span[1]) if span else 0
        if self._response_position > self.position:
            raise TransientError("the server sent another range than the one asked for")
        self._honours_ranges = bool(span)
        self._size = int(size) if size.isdecimal() else None
        if span and not self.facts.version:
            self.facts.size = self._size
        self._check_version(headers.get("ETag") or headers.get("Last-Modified"), self._size)
        if not self._reads_ahead and urlsplit(response.url)[:2] != urlsplit(request.full_url)[:2]:
            self.facts.redirect = response.url  # Spares the hub's rate limit.
        return response

    def _address(self) -> tuple[str, str | None]:
        """The URL to ask, and the value of its Authorization header."""
        parts = urlsplit(self.location)
        url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        if parts.username is None:
            return url, None
        return url, "Basic " + base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()

    def _request(self, url: str, authorization: str | None) -> urllib.request.Request:
        last = "" if self._reads_ahead else self._wanted_end - 1
        headers = {"Range": f"bytes={self.position}-{last}", "User-Agent": "flamingo_data"}
        request = urllib.request.Request(quote(url, safe=_URL_PUNCTUATION), headers=headers)
        if authorization:
            request.add_unredirected_header("Authorization", authorization)
        return request

    def _error_for(self, status: int) -> Exception:
        if status >= 500 or status in (408, 425, 429):
            return TransientError(f"HTTP {status}")
        if status in (404, 410, 416):
            return changed_error(self.location) if self.facts.version else ShardError("missing", f"HTTP {status}")
        if status < 400:
            return self._refusal(f"its redirects (HTTP {status}) lead to no file. Check the address")
        return AccessDenied(
            f"Cannot read {label_of(self.location)}: HTTP {status}. "
            "Check the credentials, and that a signed URL has not expired."
        )

    def _refusal(self, why: str) -> StoreError:
        return StoreError(f"Cannot read {label_of(self.location)}: {why}.")

    def close(self) -> None:
        if self._response:
            self._response.close()
        self._response = None
