"""The formats that `shards` may have, as the files' names tell them. A new one is a `FileSource` and a line here."""

from __future__ import annotations

import os

from flamingo_data.errors import ConfigError
from flamingo_data.sources.patterns import JSON_SUFFIXES
from flamingo_data.sources.rows.json_source import JsonSource
from flamingo_data.sources.rows.parquet import ParquetSource
from flamingo_data.sources.source import FileSource
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.locations import PIPE, label_of, name_of

_FORMATS: dict[tuple[str, ...], type[FileSource]] = {(".parquet",): ParquetSource, JSON_SUFFIXES: JsonSource}
# Only a pipe's command unpacks these.
_PROGRAMS = {".bz2": "bzip2", ".xz": "xz"}
_REFUSED = {
    (".csv", ".tsv", ".csv.gz", ".tsv.gz"): (
        "is a CSV table, which cannot be a shard. If its rows name images or videos, give it as the source's "
        "'manifest', or run 'flamingo-data convert pairs'. Otherwise save it as Parquet or JSON lines."
    ),
    (".arrow", ".feather"): "is an Arrow file, which cannot be a shard. Save it as Parquet, with Dataset.to_parquet().",
}


def format_of(location: str) -> type[FileSource]:
    """The source that reads it. A name that tells nothing is a tar's."""
    if location.endswith(".tar"):  # There may be millions.
        return TarSource
    name = name_of(location).lower()
    unpacked, ending = os.path.splitext(name)
    is_pipe = location.startswith(PIPE)
    if (program := _PROGRAMS.get(ending)) and unpacked.endswith(JSON_SUFFIXES):
        if is_pipe:
            return JsonSource
        raise ConfigError(f"{label_of(location)} is {program} data. Read it with 'pipe:{program} -dc NAME'.")
    for suffixes, refusal in _REFUSED.items():
        if name.endswith(suffixes) and not is_pipe:
            raise ConfigError(f"{label_of(location)} {refusal}")
    return next((source for suffixes, source in _FORMATS.items() if name.endswith(suffixes)), TarSource)
