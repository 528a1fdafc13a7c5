"""Streams the rows of a CSV or TSV file, having found its header and its delimiter."""

from __future__ import annotations

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import IO

from flamingo_data.errors import ConfigError
from flamingo_data.limits import MB, Limits
from flamingo_data.sources.tables.rows import Row, check_header, check_text, column_name, lacking_columns

_DELIMITERS = (",", "\t", ";", "|")
_LINES_TO_FIND_HEADER = 50
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*$', re.IGNORECASE)


def delimited_rows(name: str, text: IO[str], wanted: list[list[str]], limits: Limits) -> Iterator[Row]:
    lines = _lines(name, text, limits)
    top = list(itertools.islice((entry for entry in lines if entry[1].strip()), 1))
    if not top:
        raise ConfigError(f"{name} is empty. It needs a header line and one line for each row.")
    top += itertools.islice(lines, _LINES_TO_FIND_HEADER)
    start, delimiter = _find_header(top, wanted)
    records = _split(name, itertools.chain(top[start:], lines), delimiter)
    number, cells = next(records)
    names = [column_name(cell) for cell in cells]
    check_header(f"{name}, line {number}", names, wanted)
    width = max((index + 1 for index, each in enumerate(names) if each), default=0)
    for number, cells in records:
        cells = [cell.strip() for cell in cells]
        if any(cells[width:]):
            raise ConfigError(
                f"{name}, line {number} has more cells than the header's {width}. "
                f"Put double quotes around a cell that holds {delimiter!r}, or name the extra column."
            )
        is_header = len(cells) >= width and all(column_name(cell) == each for cell, each in zip(cells, names))
        if any(cells) and not is_header:
            pairs = itertools.zip_longest(names[:width], cells[:width])
            yield Row(((each, cell or None) for each, cell in pairs if each), f"{name}, line {number}")


def _lines(name: str, text: IO[str], limits: Limits) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(limits.text_bytes + 1), ""), 1):
        if len(line) > limits.text_bytes:
            raise ConfigError(limits.exceeded("text_bytes", f"{name}, line {number} is too long") + ".")
        check_text(name, line, number)
        yield number, line.lstrip("\ufeff").rstrip("\x1a")  # Joined files keep their marks; DOS ends with ^Z.


def _find_header(top: list[tuple[int, str]], wanted: list[list[str]]) -> tuple[int, str]:
    """The first line with the most wanted columns, and the delimiter that gives it the most names."""
    hint = _SEPARATOR_HINT.match(top[0][1])  # Excel's own way to name the delimiter.
    best, found = (-1, 0, 0), (0, ",")
    for index, (_, line) in enumerate(top):
        for delimiter in [hint[1]] if hint else _DELIMITERS:
            cells = next(csv.reader([line[: MB // 16]], delimiter=delimiter, skipinitialspace=True), [])
            names = [name for name in map(column_name, cells) if name]
            score = (len(wanted) - len(lacking_columns(names, wanted)), -index, len(names))
            if any(c.isalnum() for c in line) and not (hint and index == 0) and score > best:
                best, found = score, (index, delimiter)
    return found


def _split(name: str, lines: Iterator[tuple[int, str]], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its cells."""
    put_back: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def take() -> Iterator[str]:
        while entry := (put_back.popleft() if put_back else next(lines, None)):
            taken.append(entry)
            yield entry[1]

    for line in take():
        number, cells = taken[0][0], line.split(delimiter)
        if '"' in line:
            try:
                source = itertools.chain([line], take())
                quoted = next(csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True))
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in quoted):
                    raise csv.Error("the quotes span rows")
                cells = quoted
            except csv.Error as error:
                if "field limit" in str(error) and (delimiter != "\t" or len(taken) == 1):
                    raise ConfigError(
                        f"{name}, line {number} has an unclosed quote, or a cell of over {csv.field_size_limit():,} "
                        "characters. Close the quote, or save the table as JSON lines."
                    ) from None
                if delimiter != "\t":
                    raise ConfigError(
                        f"{name}, line {number} has a stray or unclosed quote ({error}). Quote the whole cell, and "
                        'write "" for each quote inside it.'
                    ) from None
                # Spreadsheets quote the cells of a TSV, but in most data sets a quote is just a character.
                put_back.extendleft(reversed(taken[1:]))
        taken.clear()
        yield number, cells
