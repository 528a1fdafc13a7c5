"""A row's values as files, as text and as JSON."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any, Callable

import orjson
import pybase64

from flamingo_data.common.media_types import suffix_by_content
from flamingo_data.errors import BadSample
from flamingo_data.sources.payloads import Payload, payload_suffix


class JsonValue(bytes):
    """A member that holds a column's list or mapping as JSON, and so must not be taken for text."""


def file_content(value: Any) -> Any:
    """The bytes, or else the path, of the `{bytes, path}` that `datasets` writes. Any other value as it is."""
    if not isinstance(value, dict):
        return value
    content = value.get("bytes")
    return content if isinstance(content, bytes) or is_payload(content) else value.get("path")


def is_payload(value: Any) -> bool:
    """Whether it is a file in base64, bare or as a data URI."""
    return isinstance(value, str) and (value.startswith("data:") or payload_suffix(value) is not None)


def decode_payload(text: str) -> bytes:
    """Invalid base64 stays as it is, so that it costs its sample only when a decoder is given it."""
    with suppress(BadSample):
        if payload := Payload.of(text):
            return payload.decode()
    return text.encode(errors="replace")


def text_in(data: bytes) -> str | None:
    """The text that some writers store as bytes, without Parquet's mark for UTF-8. None for any other bytes."""
    if b"\0" not in data and not suffix_by_content(data):
        with suppress(UnicodeDecodeError):
            return data.decode()
    return None


def replace_bytes(value: Any, store: Callable[[bytes], str]) -> Any:
    """A copy in which all bytes, however deep, have given way to their text or to the name that `store` returns."""
    if isinstance(value, dict):
        if value.keys() <= {"bytes", "path"} and isinstance(value.get("bytes"), bytes):
            return store(value["bytes"])
        return {name: replace_bytes(item, store) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [replace_bytes(item, store) for item in value]
    if isinstance(value, bytes):
        return store(value) if (text := text_in(value)) is None else text
    return value


def as_column_member(value: Any) -> bytes:
    """A column's value as a member of its own."""
    if isinstance(value, (list, dict)):
        return JsonValue(as_json(value))
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return value if isinstance(value, bytes) else as_json(value).strip(b'"')  # A date would have quotes.


def _as_text(value: Any) -> str:
    return pybase64.b64encode_as_string(value) if isinstance(value, bytes) else str(value)


def as_json(value: Any, default: Callable[[Any], str] = _as_text) -> bytes:
    """`default` spells what JSON has no type for: bytes in base64, and decimals and times as text."""
    try:
        return bytes(memoryview(orjson.dumps(value, default=default)))  # Its own result holds on to 4 kB or more.
    except TypeError:  # Half a surrogate pair or a huge integer is passed on, for the task to judge.
        return json.dumps(value, default=default, skipkeys=True).encode()
