"""Reads the keys of a list, or the rows of a table to join, a batch at a time."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson

from flamingo_data.common import checks
from flamingo_data.common.files import encoding_of
from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.rows.arrow_values import values_of
from flamingo_data.sources.rows.headers import column_name
from flamingo_data.sources.rows.parquet.reader import PARQUET_MAGIC, open_parquet
from flamingo_data.sources.rows.tables import read_table
from flamingo_data.sources.rows.values import text_in

_ROWS = 1 << 16
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
# Not as in "photo #12".
_COMMENT = re.compile(rb"(?! #\d)\s+#")
_DATACOMP = np.dtype("u8,u8")


class Wanted(NamedTuple):
    """What to take from a file."""

    #: The column of keys is the first of these that exists. A single one was named by the user.
    key_columns: tuple[str, ...]
    #: A table's other columns. None for a list.
    columns: tuple[str, ...] | None = None
    all_columns: bool = False


class KeyBatch(NamedTuple):
    """Some of a file's keys, and for a table their rows."""

    keys: list[bytes]
    #: Whether the keys were stored as numbers, which have lost any zeros in front.
    are_numbers: bool = False
    #: For a table, each key's row as a line of JSON.
    rows: Sequence[bytes] = ()
    #: Its file, as messages show it.
    label: str = ""
    #: The rows that were left out for having no key.
    blanks: int = 0


def read_batches(path: str, label: str, wanted: Wanted, limits: Limits) -> Iterator[KeyBatch]:
    """`path` is the local file, which messages call `label`."""
    keys = blanks = 0
    for batch in _batches(path, label, wanted, limits):
        keys, blanks = keys + len(batch.keys), blanks + batch.blanks
        yield batch._replace(label=label)
    if blanks and not keys and wanted.columns is None:
        raise ConfigError(f"{label} has {blanks:,} rows, but its column of keys is empty. Name the right column.")


def _batches(path: str, label: str, wanted: Wanted, limits: Limits) -> Iterator[KeyBatch]:
    with open(path, "rb") as file:
        head = file.read(8)
    if head.startswith(PARQUET_MAGIC):
        return _parquet_batches(path, label, wanted)
    if wanted.columns is not None or label.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES):
        return _table_batches(path, label, wanted, limits)
    return _array_batches(path, label) if head.startswith(b"\x93NUMPY") else _text_batches(path, label, head)


def as_key(value: Any) -> bytes | None:
    """None for what cannot be a key. `tar -C folder .` puts `./` before every key, which nobody lists."""
    if isinstance(value, str):
        return value.strip().removeprefix("./").encode(errors="surrogatepass")
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53):
        return b"%d" % value
    return value if isinstance(value, bytes) else None


def _text_batches(path: str, label: str, head: bytes) -> Iterator[KeyBatch]:
    try:
        file: Any = gzip.open(path) if head.startswith(b"\x1f\x8b") else open(path, "rb")  # noqa: SIM115
        with file, io.TextIOWrapper(file, encoding_of(file.peek(4)[:4])) as text:
            while lines := (text.read(MB) + text.readline(MB)).encode():
                if b"\0" in lines:
                    raise UnicodeError("it holds NUL bytes")
                yield KeyBatch(_keys_in(lines))
    except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{label} is no list of keys ({error}). Save it as UTF-8, one key on each line.") from None


def _keys_in(lines: bytes) -> list[bytes]:
    lines = (b"\n" + lines).replace(b"\n\xef\xbb\xbf", b"\n").replace(b"\n./", b"\n")  # Joined files keep their marks.
    keys = list(filter(None, map(bytes.strip, lines.split(b"\n"))))
    if b"#" in lines:  # The whole line stays a key too, since a key may hold a `#`.
        keys += [
            key[: comment.start()] for key in keys if not key.startswith(b"# ") and (comment := _COMMENT.search(key))
        ]
    return keys


def _array_batches(path: str, label: str) -> Iterator[KeyBatch]:
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise ConfigError(f"{label} is cut short, or holds Python objects ({error}). Save it again.") from None
    is_datacomp = [array.dtype[name] for name in array.dtype.names or ()] == [_DATACOMP[0]] * 2
    if array.ndim != 1 or not (is_datacomp or array.dtype.kind in "iuSU" or not array.size):
        raise ConfigError(
            f"{label} holds {array.dtype} of shape {array.shape}. "
            "Save one row of whole numbers or of texts, or DataComp's dtype 'u8,u8'."
        )
    for start in range(0, len(array), _ROWS):
        part = array[start : start + _ROWS]
        if is_datacomp:
            yield KeyBatch(part.astype(">u8,>u8").tobytes().hex(" ", 16).encode().split())
        else:
            yield _batch(label, part.tolist())


def _parquet_batches(path: str, label: str, wanted: Wanted) -> Iterator[KeyBatch]:
    with open_parquet(path, label) as reader:
        names = reader.schema.names
        is_plain_list = wanted.columns is None and len(names) == 1 and len(wanted.key_columns) > 1
        key, columns = (names[0], {}) if is_plain_list else _chosen(label, wanted, names)
        if wanted.all_columns:
            columns = {each.name: each.name for each in reader.schema if "binary" not in str(each.type)} | columns
        for stored in reader.batches(_ROWS // 8, {key, *columns.values()}):
            rows = None
            if wanted.columns is not None:
                cells = zip(*(values_of(stored[column]) for column in columns.values()))
                rows = [dict(zip(columns, row)) for row in cells] if columns else [{}] * len(stored)
            yield _batch(label, values_of(stored[key]), rows)


def _table_batches(path: str, label: str, wanted: Wanted, limits: Limits) -> Iterator[KeyBatch]:
    table = read_table(path, limits=limits, expected=[wanted.key_columns, *(wanted.columns or ())])
    names = dict[str, None]()
    while rows := list(islice(table, _ROWS // 8)):
        names.update((name, None) for row in rows for name in row)  # JSON's records may leave out what is null.
        key, columns = _chosen(label, wanted, list(names))
        if wanted.all_columns:
            columns = {name: name for name in names} | columns
        kept = [{name: row.get(column) for name, column in columns.items()} for row in rows]
        yield _batch(label, [row.get(key) for row in rows], None if wanted.columns is None else kept)


def _chosen(label: str, wanted: Wanted, names: list[str]) -> tuple[str, dict[str, str]]:
    """The file's names for the column of keys, and for each other one that is wanted."""
    own = {column_name(name): name for name in names}

    def find(*choices: str) -> str:
        for choice in choices:
            if found := choice if choice in names else own.get(column_name(choice)):
                return found
        raise ConfigError(f"{label} has no column {choices[0]!r}. {checks.suggestion(choices[0], names)}")

    return find(*wanted.key_columns), {name: find(name) for name in wanted.columns or ()}


def _batch(label: str, values: list[Any], rows: list[Any] | None = None) -> KeyBatch:
    """A row without a key matches no sample, so it is left out."""
    count = len(values)
    if None in values or "" in values:
        rows = rows and [row for row, value in zip(rows, values) if value not in (None, "")]
        values = [value for value in values if value not in (None, "")]
    keys: list[Any] = list(map(as_key, values))
    if None in keys:
        raise ConfigError(f"{label} has the key {values[keys.index(None)]!r:.60}. Keys are texts or whole numbers.")
    try:
        lines = [orjson.dumps(row, _as_text, orjson.OPT_APPEND_NEWLINE) for row in rows or ()]
    except orjson.JSONEncodeError as error:
        raise ConfigError(f"{label} cannot be joined ({error}). Use its texts, numbers, lists and structs.") from None
    return KeyBatch(keys, bool(values) and not isinstance(values[0], (str, bytes)), lines, blanks=count - len(keys))


def _as_text(value: Any) -> str:
    """For decimals, times, and text that was stored as bytes."""
    if (text := text_in(value) if isinstance(value, bytes) else str(value)) is None:
        raise TypeError
    return text
