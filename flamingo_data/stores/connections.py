"""HTTP requests over pooled connections, with proxies, redirects and a minimum transfer rate."""

from __future__ import annotations

import http.client
import io
import os
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from flamingo_data.common.limits import Limits
from flamingo_data.errors import FlamingoDataError, StoreError
from flamingo_data.stores.errors import TransientError, causes, check_open_files
from flamingo_data.stores.per_process import PerProcess
from flamingo_data.stores.retries import MinimumRate

Response = urllib3.BaseHTTPResponse

_MOST_REDIRECTS = 10
_MOST_HOSTS, _MOST_CONNECTIONS_TO_A_HOST = 6, 32
_LONGEST_ERROR_BYTES = 16 * 1024
_URL_PUNCTUATION = "%/:=&?~+!$,;'@()*[]"

_rate: ContextVar[MinimumRate] = ContextVar("rate")
_managers = PerProcess[urllib3.PoolManager]()
#: Servers known to redirect elsewhere. Some, like the hub, sign the new URL for only the range that was asked for.
redirecting_origins: set[tuple[str, str]] = set()


def get(
    url: str, headers: Mapping[str, str], credentials: Mapping[str, str], limits: Limits, is_direct: bool = False
) -> tuple[Response, str]:
    """Send a GET and follow redirects. Return the response, with its body unread, and the final URL.

    `credentials` are headers that are dropped when a redirect leaves the server. `headers`, such as a range, are not
    sent to a server in `redirecting_origins`, unless `is_direct` says that it serves this object itself.
    """
    url, redirects = quote(url, safe=_URL_PUNCTUATION), 0
    while True:
        sent = headers if is_direct or origin_of(url) not in redirecting_origins else {}
        _rate.set(MinimumRate(limits))
        response = _manager(*origin_of(url)).urlopen(
            "GET",
            url,
            headers={"User-Agent": "flamingo_data", **sent, **credentials},
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
            timeout=limits.stall_seconds,
        )
        if response.status < 300 and sent != headers:
            release(response)
            is_direct = True
            continue
        target = response.get_redirect_location()
        following = urljoin(url, quote(target, safe=_URL_PUNCTUATION, encoding="latin-1")) if target else ""
        if redirects == _MOST_REDIRECTS or not following.startswith(("http://", "https://")):
            return response, url
        finish(response)
        if origin_of(following) != origin_of(url):
            redirecting_origins.add(origin_of(url))
            credentials = {}
        url, redirects = following, redirects + 1


def origin_of(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc


def finish(response: Response) -> bytes:
    """Read the start of an error's or redirect's body, and release the response.

    A body that is read to its end lets the connection be reused.
    """
    try:
        return response.read(_LONGEST_ERROR_BYTES)
    finally:
        release(response)


def release(response: Response) -> None:
    response.close()
    response.release_conn()


@contextmanager
def translating_errors(label: str) -> Iterator[None]:
    """Turn urllib3's and the socket's errors into `TransientError`, or `StoreError` if a retry cannot help."""
    try:
        yield
    except FlamingoDataError:
        raise
    except (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError, ValueError) as error:
        check_open_files(error, label)
        *_, root = causes(error)
        if isinstance(root, ssl.SSLCertVerificationError):
            why = f"{root.verify_message}. Point SSL_CERT_FILE at its authority"
        elif isinstance(error, (ValueError, http.client.InvalidURL)):
            why = "it is not a valid URL. Check the host, the port and any proxy, and percent-encode a password"
        else:
            raise TransientError(str(root) or type(root).__name__) from None
        raise StoreError(f"Cannot read {label}: {why}.") from None


def _manager(scheme: str, host: str) -> urllib3.PoolManager:
    proxy = _proxy_for(scheme, host)
    is_secure = scheme == "https" or proxy.startswith("https")
    key = proxy, is_secure, os.environ.get("SSL_CERT_FILE")
    return _managers.get(key, lambda: _new_manager(proxy, is_secure))


@lru_cache(1024)
def _proxy_for(scheme: str, host: str) -> str:
    proxy = "" if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme, "")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _new_manager(proxy: str, is_secure: bool) -> urllib3.PoolManager:
    options: dict[str, Any] = {"num_pools": _MOST_HOSTS, "maxsize": _MOST_CONNECTIONS_TO_A_HOST}
    if is_secure:  # Otherwise each connection would load all certificates again.
        options["ssl_context"] = ssl.create_default_context()
    if login := urllib3.util.parse_url(proxy).auth:
        options["proxy_headers"] = urllib3.make_headers(proxy_basic_auth=unquote(login))
    manager = urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
    return manager


class _RateCheckedSocket(io.RawIOBase):
    """Enforces the minimum rate.

    A socket's own timeout restarts with each byte, so a response could trickle for ever.
    """

    def __init__(self, socket: Any, rate: MinimumRate) -> None:
        self._socket, self._rate = socket, rate

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        started = time.monotonic()
        received: int = self._socket.readinto(buffer)
        self._rate.note(received, time.monotonic() - started)
        return received

    def close(self) -> None:
        self._socket.close()
        super().close()


class _RateCheckedResponse(http.client.HTTPResponse):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fp = io.BufferedReader(_RateCheckedSocket(self.fp.detach(), _rate.get()))


class _Connection(HTTPConnection):
    response_class = _RateCheckedResponse


class _SecureConnection(HTTPSConnection):
    response_class = _RateCheckedResponse


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection
