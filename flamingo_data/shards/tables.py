"""Streams the rows of a table as spreadsheets, Windows and data tools save it."""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import json
import os
import re
import unicodedata
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import IO, Any, Union

from flamingo_data import checks
from flamingo_data.errors import ConfigError
from flamingo_data.files import encoding_of
from flamingo_data.limits import MB, Limits

#: A column's name, or several names of which one is enough.
Column = Union[str, Sequence[str]]

_DELIMITERS = (",", "\t", ";", "|")
_LINES_TO_FIND_HEADER = 50
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*$', re.IGNORECASE)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Row(dict[str, Any]):
    """Cells by normalised column name. A text table's cells are stripped strings, or None where empty."""

    def __init__(self, cells: Iterable[tuple[str, Any]], place: str) -> None:
        super().__init__(cells)
        #: Where messages should point, such as `captions.csv, line 12`.
        self.place = place

    def take(self, names: Sequence[str]) -> Any:
        """Remove and return the cell of the first of these columns that the row has; None if it has none."""
        return next((self.pop(name) for name in names if name in self), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Row, (list(self.items()), self.place)


def read_table(
    path: str | os.PathLike[str], required: Sequence[Column] = (), limits: Limits | None = None
) -> Iterator[Row]:
    """Yield the rows of a CSV, TSV, JSON list, JSONL or Parquet file. Text formats may be gzipped.

    The content decides the format and the delimiter. `required` columns must be in the header (in JSON, in the
    first record); they also tell the header from title lines above it. Every fault is a `ConfigError`.
    """
    name, limits = os.fspath(path), limits or Limits()
    wanted = [[column_name(each) for each in ([c] if isinstance(c, str) else c)] for c in required]
    try:
        with open(name, "rb") as file:
            yield from _rows(name, file, wanted, limits)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from None
    except UnicodeError as error:
        raise ConfigError(f"{name} is not valid text ({error}). Save it as UTF-8.") from None


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """`" File Name"` and `file-name` both become `file_name`."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", header) if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s-]+", "_", visible.strip().lower())


def _rows(name: str, file: Any, wanted: list[list[str]], limits: Limits) -> Iterator[Row]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    head = file.peek(4096)[:4096]
    if head.startswith(_WORKBOOKS):
        raise ConfigError(f"{name} is a workbook or a zip file. Save the sheet as 'CSV UTF-8', or unpack the file.")
    if head.startswith(b"PAR1") or name.lower().endswith(".parquet"):
        yield from _named(name, _parquet_records(name), wanted)
        return
    encoding = encoding_of(head)
    # Bad bytes are let through, to be reported with the number of their line.
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        is_json = name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
        if is_json or _JSON_START.match(head.decode(encoding, errors="ignore")):
            yield from _named(name, _JsonRecords(name, text, limits), wanted)
        else:
            yield from _delimited_rows(name, _lines(name, text, limits), wanted)


def _check_text(name: str, text: str, first_line: int) -> None:
    if ("\0" in text or not text.isascii()) and (fault := _NOT_TEXT.search(text)):
        line = first_line + text.count("\n", 0, fault.start())
        likely = "UTF-16 without a byte-order mark" if "\0" in text else "a Windows code page"
        raise ConfigError(
            f"{name}, line {line} is not UTF-8 text; it may be {likely}. Save it as UTF-8 (in Excel: 'CSV UTF-8')."
        )


def _lacking(names: Iterable[str], wanted: list[list[str]]) -> list[list[str]]:
    present = set(names)
    return [choices for choices in wanted if present.isdisjoint(choices)]


def _check_header(place: str, names: Sequence[str], wanted: list[list[str]]) -> None:
    named = [name for name in names if name]
    if lacking := _lacking(named, wanted):
        raise ConfigError(
            f"{place} has no column named {' or '.join(map(repr, lacking[0]))}; it has {', '.join(named)[:300]!r}. "
            "Rename the column, or add a header line if there is none."
        )
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise ConfigError(f"{place} has two columns named {twice!r}. Rename or remove one.")


def _named(name: str, records: Iterable[tuple[str, Any]], wanted: list[list[str]]) -> Iterator[Row]:
    for where, record in records:
        place = f"{name}, {where}"
        if not isinstance(record, dict):
            raise ConfigError(f"{place} holds {record!r:.40}. Each record must be an object with named fields.")
        row = Row(((column_name(key), value) for key, value in record.items()), place)
        if row and (wanted or len(row) < len(record)):
            _check_header(place, [column_name(key) for key in record], wanted)
            wanted = []
        if row:
            yield row


def _parquet_records(name: str) -> Iterator[tuple[str, Any]]:
    arrow = checks.import_extra("pyarrow", "parquet", "Reading Parquet")
    parquet = checks.import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    try:
        with open(name, "rb") as file:
            batches = parquet.ParquetFile(file).iter_batches(batch_size=1024, use_threads=False)
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
    except arrow.ArrowException as error:
        raise ConfigError(f"{name} is not a whole Parquet file ({error}). Copy it again.") from None


class _JsonRecords:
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
        _check_text(self._name, self._buffer, self._line)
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


def _lines(name: str, text: IO[str], limits: Limits) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(limits.text_bytes + 1), ""), 1):
        if len(line) > limits.text_bytes:
            raise ConfigError(limits.exceeded("text_bytes", f"{name}, line {number} is too long") + ".")
        _check_text(name, line, number)
        yield number, line.lstrip("\ufeff").rstrip("\x1a")  # Joined files keep their marks; DOS ends with ^Z.


def _delimited_rows(name: str, lines: Iterator[tuple[int, str]], wanted: list[list[str]]) -> Iterator[Row]:
    top = list(itertools.islice((entry for entry in lines if entry[1].strip()), 1))
    if not top:
        raise ConfigError(f"{name} is empty. It needs a header line and one line for each row.")
    top += itertools.islice(lines, _LINES_TO_FIND_HEADER)
    start, delimiter = _find_header(top, wanted)
    records = _split(name, itertools.chain(top[start:], lines), delimiter)
    number, cells = next(records)
    names = [column_name(cell) for cell in cells]
    _check_header(f"{name}, line {number}", names, wanted)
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


def _find_header(top: list[tuple[int, str]], wanted: list[list[str]]) -> tuple[int, str]:
    """The first line with the most wanted columns, and the delimiter that gives it the most names."""
    hint = _SEPARATOR_HINT.match(top[0][1])  # Excel's own way to name the delimiter.
    best, found = (-1, 0, 0), (0, ",")
    for index, (_, line) in enumerate(top):
        for delimiter in [hint[1]] if hint else _DELIMITERS:
            cells = next(csv.reader([line[: MB // 16]], delimiter=delimiter, skipinitialspace=True), [])
            names = [name for name in map(column_name, cells) if name]
            score = (len(wanted) - len(_lacking(names, wanted)), -index, len(names))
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
