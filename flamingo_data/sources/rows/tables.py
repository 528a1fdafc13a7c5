"""Tells a table's format by its content, and streams its rows."""

from __future__ import annotations

import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, Union

from flamingo_data.common.files import encoding_of
from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.rows.arrow_values import rows_of
from flamingo_data.sources.rows.csv_reader import csv_rows
from flamingo_data.sources.rows.headers import TableRow, check_header, check_text, column_name
from flamingo_data.sources.rows.json_reader import is_list, split_values
from flamingo_data.sources.rows.parquet.reader import PARQUET_MAGIC, open_parquet

#: A column's name, or several names of which one is enough.
Column = Union[str, Sequence[str]]

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_BATCH_ROWS = 1024
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(
    path: str | os.PathLike[str],
    required: Sequence[Column] = (),
    limits: Limits | None = None,
    *,
    expected: Sequence[Column] = (),
) -> Iterator[TableRow]:
    """Yield the rows of a CSV, TSV, JSON list, JSONL or Parquet file. Text formats may be gzipped.

    The content decides the format and the delimiter. `required` columns must be in the header (in JSON, in the
    first record); they also tell the header from title lines above it. `expected` ones only do the
    latter. Every fault is a `ConfigError`.
    """
    name, limits = os.fspath(path), limits or Limits()
    wanted, hints = _choices(required), _choices([*required, *expected])
    try:
        with open(name, "rb") as file:
            yield from _rows(name, file, wanted, hints, limits)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from None
    except UnicodeError as error:
        raise ConfigError(f"{name} is not valid text ({error}). Save it as UTF-8.") from None


def _choices(columns: Sequence[Column]) -> list[list[str]]:
    return [list(map(column_name, [column] if isinstance(column, str) else column)) for column in columns]


def _rows(name: str, file: Any, wanted: list[list[str]], hints: list[list[str]], limits: Limits) -> Iterator[TableRow]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    head = file.peek(4096)[:4096]
    if head.startswith(_WORKBOOKS):
        raise ConfigError(f"{name} is a workbook or a zip file. Save the sheet as 'CSV UTF-8', or unpack the file.")
    if head.startswith(PARQUET_MAGIC) or name.lower().endswith(".parquet"):
        yield from _named(name, _parquet_records(name), wanted)
        return
    encoding = encoding_of(head)
    # Bad bytes are let through, to be reported with the number of their line.
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        is_json = name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
        if is_json or _JSON_START.match(head.decode(encoding, errors="ignore")):
            yield from _named(name, _json_records(name, text, limits), wanted)
        else:
            yield from csv_rows(name, text, wanted, hints, limits)


def _named(name: str, records: Iterable[tuple[str, Any]], wanted: list[list[str]]) -> Iterator[TableRow]:
    for where, record in records:
        place = f"{name}, {where}"
        if not isinstance(record, dict):
            raise ConfigError(f"{place} holds {record!r:.40}. Each record must be an object with named fields.")
        if wanted and _is_whole_frame(record):
            raise ConfigError(f"{place} holds a whole table, not a row. In pandas, save it with orient='records'.")
        row = TableRow(((column_name(key), value) for key, value in record.items()), place)
        if row and (wanted or len(row) < len(record)):
            check_header(place, [column_name(key) for key in record], wanted)
            wanted = []
        if row:
            yield row


def _is_whole_frame(record: dict[str, Any]) -> bool:
    """As pandas' `to_json` writes one by default, by rows' numbers, or with `split` or `table`."""
    if record.keys() in ({"columns", "index", "data"}, {"columns", "data"}, {"schema", "data"}):
        return True
    if not (record and all(isinstance(value, dict) and value for value in record.values())):
        return False
    return any(all(map(str.isdecimal, keys)) for keys in (record, next(iter(record.values()))))


def _json_records(name: str, text: IO[str], limits: Limits) -> Iterator[tuple[str, Any]]:
    """Each record after its place."""

    def pieces() -> Iterator[bytes]:
        line = 1
        while piece := text.read(MB):
            check_text(name, piece, line)
            line += piece.count("\n")
            yield piece.encode()

    head = next(rest := pieces(), b"")
    in_list = is_list(head)
    texts = split_values(itertools.chain([head], rest), 0, limits, in_list=in_list, counts_lines=True)
    try:
        for number, each in enumerate(texts, 1):
            value = json.loads(each.text, strict=False) if each.value is None else each.value
            yield f"line {each.line}" + (f", record {number}" if in_list else ""), value
    except ShardError as error:
        raise ConfigError(f"{name}: {error.detail}.") from None


def _parquet_records(name: str) -> Iterator[tuple[str, Any]]:
    with open_parquet(name, name) as reader:
        records = itertools.chain.from_iterable(map(rows_of, reader.batches(_BATCH_ROWS, reader.schema.names)))
        yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
