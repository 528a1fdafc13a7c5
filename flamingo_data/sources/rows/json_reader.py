"""Streams the records of a JSON list or of JSON lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.rows.headers import check_text

_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


class JsonRecords:
    """The values of one JSON list, or values that follow one another, without holding the file in memory."""

    def __init__(self, name: str, text: IO[str], limits: Limits) -> None:
        self._name, self._text, self._limits = name, text, limits
        self._buffer, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(strict=False)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        in_list, number = False, 0
        while mark := self._next_mark():
            if mark == ("]" if in_list else "["):
                in_list = not in_list
                self._move_to(self._position + 1)
            else:
                number += 1
                yield f"line {self._line}" + (f", record {number}" if in_list else ""), self._value()
        if in_list:
            raise ConfigError(f"{self._name} is cut short: its list has no closing ']'. Copy it again.")

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _fill(self) -> bool:
        rest = self._buffer[self._position :]
        more = self._text.read(max(MB, len(rest)))
        self._buffer, self._position = rest + more, 0
        check_text(self._name, self._buffer, self._line)
        return bool(more)

    def _next_mark(self) -> str:
        while True:
            gap = _BETWEEN_RECORDS.match(self._buffer, self._position)
            self._move_to(gap.end() if gap else self._position)
            if self._position < len(self._buffer) or not self._fill():
                return self._buffer[self._position : self._position + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._position, error.pos)
                may_go_on = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if may_go_on and len(self._buffer) - self._position > self._limits.text_bytes:
                    what = f"{self._name}, line {self._line} starts a record that is too long"
                    raise ConfigError(self._limits.exceeded("text_bytes", what) + ".") from None
                if not (may_go_on and self._fill()):
                    raise ConfigError(
                        f"{self._name}, line {line} is not valid JSON ({error.msg.removesuffix(' at')}), in the "
                        f"record that starts on line {self._line}. Repair or remove that record."
                    ) from None
            except (RecursionError, ValueError):
                raise ConfigError(
                    f"{self._name}, line {self._line} is nested too deeply or holds a huge number."
                ) from None
            else:
                self._move_to(end)
                return value
