"""The one reader of JSON. It finds the records of JSON lines or of a list, without holding the file in memory."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, ShardError

BLANK = b" \t\r\n\x1a" + codecs.BOM_UTF8
# The first object of a file of lines ends on its own line. That of an indented file has barely begun.
_NOT_LINES = re.compile(rb"\[|\{\s*[\r\n]")
_BETWEEN_VALUES = re.compile(r"[\s,\[\]\x1a\xef\xbb\xbf]*")
# An error this near the end of what has been read may only mean that the record goes on.
_LONGEST_TOKEN = 16


class JsonText(NamedTuple):
    """One record's place and its text in UTF-8."""

    offset: int
    #: Empty for a blank line.
    text: bytes
    #: Why a line has no text.
    problem: BadSample | None = None
    #: The number of its first line, where lines are counted.
    line: int = 0
    #: What it spells, if finding its end has already shown that.
    value: Any = None


def has_lines(head: bytes) -> bool:
    """Whether a file that begins so has a record on each line."""
    return not _NOT_LINES.match(head.lstrip(BLANK))


def is_list(head: bytes) -> bool:
    return head.lstrip(BLANK).startswith(b"[")


def parse(text: bytes) -> Any:
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    try:  # The standard library is slower, but also reads the NaN that it writes.
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadSample("malformed_json", str(error)) from None


def split_lines(pieces: Iterable[bytes], offset: int, limits: Limits) -> Iterator[JsonText]:
    """Each line of the bytes that start at `offset`. None is parsed, so a bad one costs only itself."""
    parts, length = list[bytes](), 0

    def line() -> JsonText:
        if length <= limits.text_bytes:
            return JsonText(offset, b"".join(parts).lstrip(BLANK))
        detail = limits.exceeded("text_bytes", f"a line has {length:,} bytes")
        return JsonText(offset, b"", BadSample("text_too_large", detail))

    for piece in _with_line_feeds(pieces):
        start = 0
        while start < len(piece):
            end = piece.find(b"\n", start) + 1 or len(piece)
            length += end - start
            parts += [piece[start:end]] if length <= limits.text_bytes else []
            if piece[end - 1 : end] == b"\n":
                yield line()
                offset, parts, length = offset + length, [], 0
            start = end
    if length:
        yield line()


def _with_line_feeds(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A lone CR before a record becomes an LF, which moves no offset."""
    held = b""
    for piece in pieces:
        if held or b"\r" in piece:
            piece = (held + piece).replace(b"\r{", b"\n{")
            piece, held = (piece[:-1], b"\r") if piece.endswith(b"\r") else (piece, b"")
        yield piece
    yield held


def split_values(
    pieces: Iterator[bytes], offset: int, limits: Limits, *, in_list: bool, counts_lines: bool = False
) -> Iterator[JsonText]:
    """The items of a list, or values that follow one another however they are indented.

    Invalid JSON raises `ShardError`, since nothing shows where the next record starts.
    """
    # As Latin-1, a character is a byte.
    text, place, line, decoder, has_ended = "", 0, 1, json.JSONDecoder(strict=False), False
    while True:
        gap = _BETWEEN_VALUES.match(text, place)
        assert gap
        start = gap.end()
        first_line = line + gap[0].count("\n")
        try:
            value, stop = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if has_ended and start == len(text):
                if in_list and "]" not in gap[0]:
                    raise ShardError("damaged", "it is cut short: its list has no closing ']'; copy it again") from None
                return
            where = f"the record on line {first_line}" if counts_lines else f"the record at byte {offset + start:,}"
            if not isinstance(error, json.JSONDecodeError):
                raise ShardError("damaged", f"{where} is nested too deeply or holds a huge number; repair it") from None
            may_go_on = error.msg.startswith("Unterminated") or len(text) - error.pos < _LONGEST_TOKEN
            if has_ended or not may_go_on:
                is_cut = may_go_on and "\n" not in text[error.pos :]
                fault = "is cut short or is not valid JSON" if is_cut else "is not valid JSON"
                raise ShardError("damaged", f"{where} {fault} ({error.msg.removesuffix(' at')}); repair it") from None
            if len(text) - place > limits.text_bytes:
                raise ShardError("damaged", limits.exceeded("text_bytes", f"{where} is too long")) from None
            more = next(pieces, b"").decode("latin-1")
            text, offset, place, has_ended = text[place:] + more, offset + place, 0, not more
        else:
            data = text[start:stop].encode("latin-1")
            yield JsonText(offset + start, data, None, first_line, value if data.isascii() else None)
            place, line = stop, first_line + data.count(b"\n") if counts_lines else 0
