"""The one reader of CSV and TSV. It finds the header and the delimiter, and streams the rows."""

from __future__ import annotations

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import IO, NamedTuple

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.rows.headers import TableRow, check_header, check_text, column_name, lacking_columns

_DELIMITERS = (",", "\t", ";", "|")
_LINES_TO_FIND_HEADER = 50
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*$', re.IGNORECASE)
_MOST_IDLE_CHARACTERS = 16
_TSV_NAME = re.compile(r"\.tsv(\.\w+)?$", re.IGNORECASE)
_PATH = re.compile(r"://|\.\w{2,5}$")


class CsvLine(NamedTuple):
    #: Any number that tells where it is.
    number: int
    text: str


class CsvLayout(NamedTuple):
    delimiter: str
    columns: int
    #: The column that tells a row from running text, such as that of the files.
    key: int


class CsvRecord(NamedTuple):
    #: Of its first line.
    number: int
    cells: list[str]
    #: What is wrong with its quotes, worded to follow its place.
    fault: str = ""
    #: Whether that also leaves it unknown where the next record starts.
    has_lost_track: bool = False


class CsvHeader(NamedTuple):
    #: Up to the last column that has a name.
    names: list[str]
    layout: CsvLayout

    def excess(self, cells: list[str]) -> str:
        """The fault of a record with too many cells, worded to follow its place; otherwise empty."""
        if not any(cells[len(self.names) :]):
            return ""
        return (
            f"has more cells than the header's {len(self.names)}. "
            f"Put double quotes around a cell that holds {self.layout.delimiter!r}, or name the extra column."
        )

    def is_row(self, cells: list[str]) -> bool:
        """False for a blank line, and for the header again, as in files that were joined."""
        return any(cells) and not (len(cells) >= len(self.names) and all(map(_spells, cells, self.names)))

    def pairs(self, cells: list[str]) -> Iterator[tuple[str, str | None]]:
        return ((name, cell or None) for name, cell in itertools.zip_longest(self.names, cells) if name)


def csv_rows(
    name: str, text: IO[str], wanted: list[list[str]], hints: list[list[str]], limits: Limits
) -> Iterator[TableRow]:
    """The header must have one of each list of `wanted` names. It is the line that has most of the `hints`."""
    header, number, records = read_header(name, _lines(name, text, limits), hints, f"{name}, line")
    check_header(f"{name}, line {number}", header.names, wanted)
    for record in records:
        if fault := record.fault or header.excess(record.cells):
            raise ConfigError(f"{name}, line {record.number} {fault}")
        if header.is_row(record.cells):
            yield TableRow(header.pairs(record.cells), f"{name}, line {record.number}")


def read_header(
    name: str, lines: Iterator[CsvLine], hints: list[list[str]], place: str
) -> tuple[CsvHeader, int, Iterator[CsvRecord]]:
    """The header, its line's number, and the records after it. In messages, `place` goes before that number."""
    top = list(itertools.islice((entry for entry in lines if entry.text.strip()), 1))
    if not top:
        raise ConfigError(f"{name} is empty. It needs a header line and one line for each row.")
    top += itertools.islice(lines, _LINES_TO_FIND_HEADER)
    start, delimiter = _find_header(top, hints, _TSV_NAME.search(name) is not None)
    plain_names = [column_name(cell.strip().strip('"')) for cell in top[start].text.split(delimiter)]
    key = next((plain_names.index(each) for choices in hints[:1] for each in choices if each in plain_names), 0)
    layout = CsvLayout(delimiter, len(plain_names), key)
    first = next(records := split_records(itertools.chain(top[start:], lines), layout))
    if first.fault:
        raise ConfigError(f"{place} {first.number} {first.fault}")
    names = list(map(column_name, first.cells))
    width = max((index + 1 for index, each in enumerate(names) if each), default=0)
    return CsvHeader(names[:width], layout), first.number, records


def _spells(cell: str, name: str) -> bool:
    """A cell that is much longer is not normalised, which is slow."""
    return len(cell) <= len(name) + _MOST_IDLE_CHARACTERS and column_name(cell) == name


def _lines(name: str, text: IO[str], limits: Limits) -> Iterator[CsvLine]:
    for number, line in enumerate(iter(lambda: text.readline(limits.text_bytes + 1), ""), 1):
        if len(line) > limits.text_bytes:
            raise ConfigError(limits.exceeded("text_bytes", f"{name}, line {number} is too long") + ".")
        check_text(name, line, number)
        yield CsvLine(number, line.lstrip("\ufeff").rstrip("\x1a"))  # Joined files keep their marks; DOS ends with ^Z.


def _find_header(top: list[CsvLine], wanted: list[list[str]], is_tsv: bool) -> tuple[int, str]:
    """The first line with the most wanted columns, and the delimiter that gives it the most names."""
    hint = _SEPARATOR_HINT.match(top[0].text)  # Excel's own way to name the delimiter.
    # A header of one column shows no delimiter, and the first one wins.
    delimiters = [hint[1]] if hint else ["\t", *_DELIMITERS] if is_tsv else _DELIMITERS
    best, found = (-1, False, 0, 0), (0, ",")
    for index, (_, line) in enumerate(top):
        for delimiter in delimiters:
            cells = next(csv.reader([line[: MB // 16]], delimiter=delimiter, skipinitialspace=True), [])
            names = [name for name in map(column_name, cells) if name]
            matches = len(wanted) - len(lacking_columns(names, wanted))
            # A title may be a single word that is also a column's name, such as "Videos".
            score = (matches, matches > 0 and len(names) > 1, -index, len(names))
            if any(c.isalnum() for c in line) and not (hint and index == 0) and score > best:
                best, found = score, (index, delimiter)
    return found


def split_records(lines: Iterator[CsvLine], layout: CsvLayout) -> Iterator[CsvRecord]:
    delimiter = layout.delimiter
    put_back: deque[CsvLine] = deque()
    taken: list[CsvLine] = []

    def take() -> Iterator[str]:
        while entry := (put_back.popleft() if put_back else next(lines, None)):
            taken.append(entry)
            yield entry.text

    for line in take():
        number, cells = taken[0].number, line.split(delimiter)
        broken = None
        if '"' in line:
            quoted, fault = None, ""
            try:
                source = itertools.chain([line], take())
                quoted = next(csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error as error:
                fault = str(error)
            if delimiter == "\t" and _has_bare_quotes([text for _, text in taken], quoted, fault, layout):
                put_back.extendleft(reversed(taken[1:]))
            elif quoted is None:
                broken = CsvRecord(number, [], _quoting_fault(fault), len(taken) > 1 or "field limit" in fault)
            else:
                cells = quoted
        taken.clear()
        yield broken or CsvRecord(number, [cell.strip() for cell in cells])


def _has_bare_quotes(lines: list[str], quoted: list[str] | None, fault: str, layout: CsvLayout) -> bool:
    """pandas and spreadsheets quote the cells of a TSV, but in most data sets a quote is just a character.

    `lines` are those that quoting makes one record of, with the cells `quoted` or with a `fault`.
    """
    rows = [line.split("\t") for line in lines]
    first, *others = (_look(row[layout.key]) if len(row) > max(1, layout.key) else "" for row in rows)
    swallows_a_row = bool(first) and first in others
    if quoted is None:
        return swallows_a_row or "field limit" not in fault
    return swallows_a_row or (len(rows[0]) == layout.columns and len(quoted) != layout.columns)


def _look(cell: str) -> str:
    cell = cell.strip()
    return "path" if _PATH.search(cell) else "text" if " " in cell else "word" if cell else ""


def _quoting_fault(fault: str) -> str:
    if "field limit" in fault:
        return (
            f"has an unclosed quote, or a cell of over {csv.field_size_limit():,} characters. "
            "Close the quote, or save the table as JSON lines."
        )
    return f'has a stray or unclosed quote ({fault}). Quote the whole cell, and write "" for each quote inside it.'
