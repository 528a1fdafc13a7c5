"""JSON with base64 images in it. The images are nearly all of its bytes, so they are neither parsed nor copied."""

from __future__ import annotations

import re
from typing import Any

import orjson
import pybase64

from flamingo_data.errors import BadSample
from flamingo_data.limits import Limits
from flamingo_data.text.parsing import as_utf8, parse_json

_PAYLOAD_START = re.compile(rb'"(?:image_base64|base64_image)"\s*:\s*"')
_LONGEST_URI_HEAD = 100
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Payload:
    """One image, still in base64."""

    def __init__(self, text: memoryview) -> None:
        head = bytes(text[:_LONGEST_URI_HEAD])
        self._text = text[head.find(b",") + 1 :] if head.startswith(b"data:") else text

    @classmethod
    def of(cls, value: Any) -> Payload | None:
        if isinstance(value, str):
            value = value.encode(errors="replace")
        return cls(memoryview(b"".join(value.split()))) if isinstance(value, bytes) and value else None

    def decoded_size(self) -> int:
        return (len(self._text) - bytes(self._text[-2:]).count(b"=")) * 3 // 4

    def decode(self) -> bytes:
        try:
            return pybase64.b64decode(self._text, validate=True)
        except ValueError:
            try:  # Slower, but it takes stray spaces, missing padding and the URL-safe alphabet.
                text = b"".join(bytes(self._text).split()).rstrip(b"=").translate(_FROM_URL_SAFE)
                return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
            except ValueError as error:
                raise BadSample("corrupt_image", f"its base64 is invalid: {error}") from None


class EmbeddedJson:
    """A parsed record, and the payloads that were lifted out of it."""

    def __init__(self, fields: Any, lifted: dict[str, Payload] | None = None) -> None:
        if not isinstance(fields, dict):
            raise BadSample("malformed_document", "the JSON is not an object")
        self.fields, self._lifted = fields, lifted or {}

    @classmethod
    def parse(cls, data: bytes, limits: Limits) -> EmbeddedJson:
        data = as_utf8(data)
        view, rest, position = memoryview(data), [], 0
        lifted: dict[str, Payload] = {}
        while match := _PAYLOAD_START.search(data, position):
            start = match.end()
            end = data.find(b'"', start)
            if end < 0 or data[end - 1] == ord("\\"):
                break
            token = f"\x7f{len(lifted)}"
            payload = Payload(view[start:end]) if data.find(b"\\", start, end) < 0 else _unescaped(data[start:end])
            if payload is None:
                break
            lifted[token] = payload
            rest += [data[position:start], token.encode()]
            position = end
        return cls(parse_json(b"".join([*rest, data[position:]]), limits), lifted)

    def payload(self, entry: Any, name: str) -> Payload | None:
        value = entry.get(name) if isinstance(entry, dict) else None
        return self._lifted[value] if isinstance(value, str) and value in self._lifted else Payload.of(value)


def _unescaped(text: bytes) -> Payload | None:
    try:
        return Payload.of(orjson.loads(b'"%s"' % text))
    except orjson.JSONDecodeError:
        return None
