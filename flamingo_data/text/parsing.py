"""A member's bytes as text or JSON, however it was saved. Anything unreadable is a `BadSample`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import orjson

from flamingo_data.common.files import decode_text, encoding_of
from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample

_NO_STRUCTURE = bytes(set(range(256)) - set(b'",[{'))


def parse_text(data: bytes, limits: Limits) -> str:
    _check_size(data, limits)
    return _decoded(data)


def as_utf8(data: bytes) -> bytes:
    """The same text without a byte-order mark."""
    return data if encoding_of(data) == "utf-8" else _decoded(data).encode()


def parse_json(data: bytes, limits: Limits) -> Any:
    _check_size(data, limits)
    # A parsed value takes some 30 times the memory of its shortest spelling.
    if len(data) > limits.json_values and (values := _count_values(as_utf8(data))) > limits.json_values:
        raise BadSample("json_too_large", limits.exceeded("json_values", f"the JSON has about {values:,} values"))
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        try:  # The standard library is slower, but also reads the NaN that it writes.
            value = json.loads(_decoded(data))
        except RecursionError:
            raise _too_deep(limits) from None
        except ValueError as error:
            raise BadSample("malformed_json", str(error)) from None
    if data.count(b"[") + data.count(b"{") > limits.json_depth and _is_deeper(value, limits.json_depth):
        raise _too_deep(limits)
    return value


def _count_values(data: bytes) -> int:
    """The commas and opening brackets outside strings."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    is_quote = np.frombuffer(unescaped.translate(None, _NO_STRUCTURE), np.uint8) == ord('"')
    is_text = np.logical_xor.accumulate(is_quote)
    is_text |= is_quote
    return len(is_text) - int(np.count_nonzero(is_text))


def _too_deep(limits: Limits) -> BadSample:
    return BadSample("json_too_deep", limits.exceeded("json_depth", "the JSON is nested deeply"))


def _check_size(data: bytes, limits: Limits) -> None:
    if len(data) > limits.text_bytes:
        raise BadSample("text_too_large", limits.exceeded("text_bytes", f"it has {len(data):,} bytes of text"))


def _decoded(data: bytes) -> str:
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        raise BadSample("text_not_utf8", f"{error.reason}; save it as UTF-8") from None


def _is_deeper(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True
