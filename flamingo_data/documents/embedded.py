"""JSON with base64 images in it. The images are nearly all of its bytes, so they are neither parsed nor copied."""

from __future__ import annotations

import re
from typing import Any

import orjson

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.sources.payloads import Payload
from flamingo_data.text.parsing import as_utf8, parse_json

_PAYLOAD_START = re.compile(rb'"(?:image_base64|base64_image)"\s*:\s*"')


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
