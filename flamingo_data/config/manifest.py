"""A source that names a `manifest`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import ConfigError
from flamingo_data.limits import Limits
from flamingo_data.sources.manifest import ManifestSource
from flamingo_data.sources.manifest_rows import FILE_COLUMNS, manifest_rows
from flamingo_data.sources.source import Source
from flamingo_data.sources.tables import column_name
from flamingo_data.stores.locations import label_of, scheme_of


def manifest_source(
    limits: Limits,
    storage_options: Mapping[str, Any] | None,
    *,
    manifest: str | os.PathLike[str],
    data_folder: str | os.PathLike[str] | None = None,
    file_column: str | None = None,
    rows_per_shard: int = 256,
) -> Source:
    """Read the whole manifest now, so that a fault in it shows before training starts."""
    path = _location("manifest", manifest)
    if scheme_of(path) != "file":
        raise ConfigError(f"manifest must be a local file, not {label_of(path)}. Copy it here; its clips may stay.")
    folder = None if data_folder is None else _location("data_folder", data_folder)
    if folder and scheme_of(folder) == "pipe":
        raise ConfigError("data_folder must be a folder or a store's address, not a pipe.")
    if folder and scheme_of(folder) == "file" and not os.path.isdir(folder):
        raise ConfigError(f"data_folder {folder} is not a folder. Check the path.")
    columns = FILE_COLUMNS if file_column is None else [column_name(checks.string("file_column", file_column))]
    rows = manifest_rows(path, folder, columns, limits)
    return ManifestSource(path, rows, checks.whole_number("rows_per_shard", rows_per_shard), storage_options)


def _location(name: str, value: Any) -> str:
    text = checks.string(name, os.fspath(value) if isinstance(value, os.PathLike) else value).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(text)) if scheme_of(text) == "file" else text
