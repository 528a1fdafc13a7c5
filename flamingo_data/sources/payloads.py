"""Files that a record holds as base64 text."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pybase64

from flamingo_data.common.media_types import SIGNATURE_BYTES, suffix_by_content
from flamingo_data.errors import BadSample

_LONGEST_URI_HEAD = 100
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# No image is smaller, and a shorter text is more likely a name.
_FEWEST_CHARACTERS = 48


class Payload:
    """One image, still in base64."""

    def __init__(self, text: memoryview) -> None:
        self._text = text[bytes(text[:_LONGEST_URI_HEAD]).find(b",") + 1 :] if text[:5].tobytes() == b"data:" else text

    @classmethod
    def of(cls, value: Any) -> Payload | None:
        if isinstance(value, str):
            value = value.encode(errors="replace")
        return cls(memoryview(b"".join(value.split()))) if isinstance(value, bytes) and value else None

    def decoded_size(self) -> int:
        return (len(self._text) - self._text[-2:].tobytes().count(b"=")) * 3 // 4

    def decode(self) -> bytes:
        try:
            return pybase64.b64decode(self._text, validate=True)
        except ValueError:
            try:  # Slower, but it takes stray spaces, missing padding and the URL-safe alphabet.
                text = b"".join(bytes(self._text).split()).rstrip(b"=").translate(_FROM_URL_SAFE)
                return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
            except ValueError as error:
                raise BadSample("corrupt_image", f"its base64 is invalid: {error}") from None


def payload_suffix(text: str) -> str | None:
    """The suffix of the image, video or audio that a text holds in base64, bare or as a data URI. Else None."""
    head = text[:_LONGEST_URI_HEAD].partition(",")[0] + "," if text.startswith("data:") else ""
    if len(text) >= len(head) + _FEWEST_CHARACTERS:
        with suppress(ValueError):
            first = text[len(head) : len(head) + SIGNATURE_BYTES * 4 // 3].encode().translate(_FROM_URL_SAFE)
            return suffix_by_content(pybase64.b64decode(first, validate=True))
    return None
