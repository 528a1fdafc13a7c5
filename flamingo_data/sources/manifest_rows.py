"""The rows of a video manifest, with the same names and types whichever layout and file format it has."""

from __future__ import annotations

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from flamingo_data.common.files import encoding_of, read_text_file
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.media_root import MediaRoot, OutsidePath, common_folder
from flamingo_data.sources.rows.cells import as_text, as_texts, is_blank, is_missing, typed_measure
from flamingo_data.sources.rows.tables import read_table
from flamingo_data.sources.vocabulary import MEASURE_FIELDS
from flamingo_data.stores.locations import label_of, scheme_of

#: A manifest's records count the bytes of these columns twice, and stored states depend on that size.
MEASURED_CAPTIONS = ("captions", "cap", "caption", "text")

_FILES = ("file", "file_rejected")
_ANNOTATION_LINE = re.compile(r"[,;\t].*\.(json|jsonl|ndjson|csv|tsv|parquet)(\.gz)?[\"\s,;]*$", re.IGNORECASE)


def manifest_rows(
    path: str, data_folder: str | None, file_columns: Sequence[str], limits: Limits, root: MediaRoot | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's folder and its fields. The column that names its clip becomes `file`."""
    home = os.path.dirname(os.path.abspath(path))
    base = data_folder or home
    tables = [(base, path)]
    if _is_combine_list(path):
        tables = _kept_inside(path, list(_combined_tables(path, limits)), base, root or MediaRoot([base]))
    for folder, table in tables:
        for row in read_table(table, [file_columns], limits):
            row["file"] = row.take(file_columns)
            yield folder, {name: _typed(name, cell) for name, cell in row.items()}


def _is_combine_list(path: str) -> bool:
    """Such a list has no header, and its first line ends with the name of a table."""
    try:
        with open(path, "rb") as file:
            head = file.read(4096)
    except OSError:
        return False  # The table reader words the error.
    first = next((line for _, line in _entries(head.decode(encoding_of(head), errors="replace"))), "")
    return bool(not first.startswith(("{", "[", "PAR1")) and _ANNOTATION_LINE.search(first))


def _entries(text: str) -> list[tuple[int, str]]:
    lines = ((number, line.lstrip("\ufeff").strip()) for number, line in enumerate(text.splitlines(), 1))
    return [(number, line) for number, line in lines if line.strip(",;\x1a") and not line.startswith(("#", "sep="))]


def _combined_tables(path: str, limits: Limits) -> Iterator[tuple[str, str]]:
    for number, line in _entries(read_text_file(path, limits.text_bytes)):
        splits = (next(csv.reader([line[:8192]], delimiter=mark, skipinitialspace=True)) for mark in ",\t;")
        filled = ([cell.strip() for cell in cells if cell.strip()] for cells in splits)
        pair = next((cells for cells in filled if len(cells) == 2), None)
        if pair is None:
            raise ConfigError(f"{path}, line {number} must be 'folder,annotation_file', not {line[:200]!r}.")
        folder, table = (cell.replace("\\", "/") for cell in pair)
        if scheme_of(folder) != "file":
            raise ConfigError(f"{path}, line {number} must name a folder. Give a store's address as data_folder.")
        yield folder, table


def _kept_inside(path: str, lines: list[tuple[str, str]], base: str, root: MediaRoot) -> list[tuple[str, str]]:
    """The locations of each line's folder and table. The list is data too, so it cannot name just any."""
    home = os.path.dirname(os.path.abspath(path))
    with_home = MediaRoot([home, *root.folders])
    folders, tables, outside = [], [], []
    for folder_name, table_name in lines:
        if isinstance(folder := root.resolve(folder_name, base), OutsidePath):
            outside.append(folder.location)
        if isinstance(table := with_home.resolve(table_name), OutsidePath):
            outside.append(os.path.dirname(table.location))
        folders.append(str(folder))
        tables.append(str(table))
    if outside:
        wanted = json.dumps([*map(label_of, root.folders), common_folder(outside)], ensure_ascii=False)
        raise ConfigError(
            f"{path} names files in {label_of(outside[0])}, outside its media_root. "
            f"If you trust it with that, set media_root: {wanted}"
        )
    return list(zip(folders, tables))


def _typed(name: str, cell: Any) -> Any:
    """A spreadsheet's cell as JSON would hold it. What does not convert stays, for the task to refuse."""
    if is_missing(cell) if name in (*MEASURE_FIELDS, *_FILES) else is_blank(cell):
        return None
    if name in MEASURE_FIELDS:
        return typed_measure(name, cell)
    if name in _FILES:
        return as_text(cell) or cell
    is_caption = name in MEASURED_CAPTIONS
    # Any column may be named as the one that lists captions.
    if (is_caption or isinstance(cell, str)) and (captions := as_texts(cell)) is not None:
        return captions
    return (as_text(cell) or cell) if is_caption else cell
