"""The ways in which one request can fail, in any store."""

from __future__ import annotations

import errno
import os
import re
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from flamingo_data.errors import StoreError

_RATE_LIMIT_RESET = re.compile(r"\br=0\s*;\s*t=(\d{1,9})")


class TransientError(Exception):
    """A failure that may pass, such as a reset, a 503 or a stall. The read is retried from the byte reached."""

    def __init__(self, text: str, *, retry_after: float = 0.0, final_error: StoreError | None = None) -> None:
        """Give `final_error` if a retry is unlikely to help. It is then raised after `limits.retries` attempts."""
        super().__init__(text)
        self.retry_after, self.final_error = retry_after, final_error


class Busy(TransientError):
    """The store answered that it cannot serve now, which also shows that its address is right."""


class NotFound(Exception):
    """The store says that there is no such object."""


class Refused(Exception):
    """The store does not allow the request. The message ends with the fix."""


def error_for_status(status: int, text: str, headers: Mapping[str, str], fix: str) -> Exception:
    """The error to raise for an HTTP status of 400 or more. `headers` are looked up in lower case."""
    if status >= 500 or status in (408, 425, 429):
        return Busy(text, retry_after=_seconds_asked_for(headers))
    return NotFound(text) if status in (404, 410) else Refused(f"{text}. {fix}")


def _seconds_asked_for(headers: Mapping[str, str]) -> float:
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", after, re.ASCII):
        return float(after)
    with suppress(TypeError, ValueError, OverflowError):
        now = parsedate_to_datetime(headers["date"]).timestamp() if "date" in headers else time.time()
        return parsedate_to_datetime(after).timestamp() - now
    reset = _RATE_LIMIT_RESET.search(headers.get("ratelimit", ""))  # The hub's end of the window.
    return float(reset[1]) if reset else 0.0


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, and then each one that it wraps."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        yield cause
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__


def check_open_files(error: BaseException, label: str) -> None:
    """Raise `StoreError` if the real cause is too many open files.

    Libraries report that as a failed connection, which misleads the user.
    """
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            fix = f"This process may have {most:,}; raise that with 'ulimit -n'"
            if cause.errno == errno.ENFILE:
                fix = "Raise the machine's fs.file-max"
            raise StoreError(
                f"Cannot read {label}: {os.strerror(cause.errno)}. {fix}, or find what leaves files open."
            ) from None
