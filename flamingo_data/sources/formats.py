"""The formats that `shards` may have, as the files' names tell them. A new one is a `FileSource` and a line here."""

from __future__ import annotations

import os

from flamingo_data.errors import ConfigError
from flamingo_data.sources.patterns import ARROW_SUFFIXES, CSV_SUFFIXES, JSON_SUFFIXES
from flamingo_data.sources.rows.arrow.source import ArrowSource
from flamingo_data.sources.rows.csv_source import CsvSource
from flamingo_data.sources.rows.json_source import JsonSource
from flamingo_data.sources.rows.parquet import ParquetSource
from flamingo_data.sources.source import FileSource
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.locations import PIPE, label_of, name_of

_FORMATS: dict[tuple[str, ...], type[FileSource]] = {
    (".parquet",): ParquetSource,
    ARROW_SUFFIXES: ArrowSource,
    JSON_SUFFIXES: JsonSource,
    CSV_SUFFIXES: CsvSource,
}
# Only a pipe's command unpacks these.
_PROGRAMS = {".bz2": "bzip2", ".xz": "xz"}


def format_of(location: str) -> type[FileSource]:
    """The source that reads it. A name that tells nothing is a tar's."""
    if location.endswith(".tar"):  # There may be millions.
        return TarSource
    name = name_of(location).lower()
    unpacked, ending = os.path.splitext(name)
    if (program := _PROGRAMS.get(ending)) and unpacked.endswith((*JSON_SUFFIXES, *CSV_SUFFIXES)):
        if not location.startswith(PIPE):
            raise ConfigError(f"{label_of(location)} is {program} data. Read it with 'pipe:{program} -dc NAME'.")
        name = unpacked
    elif name.startswith(PIPE) and name.endswith((*CSV_SUFFIXES, *ARROW_SUFFIXES)):
        return TarSource  # The command makes a tar of that table.
    return next((source for suffixes, source in _FORMATS.items() if name.endswith(suffixes)), TarSource)
