"""Which archives an entry of `media_root` stands for."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.patterns import expand_braces
from flamingo_data.stores.locations import TAR_SUFFIXES, has_wildcard, label_of, name_of, scheme_of
from flamingo_data.stores.object_stores import list_shards
from flamingo_data.stores.streams import AccessDenied

ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, ".zip")

_WEB = ("http", "https")
_ENTRIES_GLANCED_AT = 1000


def names_archives(entry: str) -> bool:
    """Whether an entry of `media_root` names archives, and not a folder."""
    label = label_of(entry)
    return (label.lower().endswith(ARCHIVE_SUFFIXES) or "*" in label) and not os.path.isdir(entry)


def expand_archives(pattern: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
    """The archives that a name, a brace pattern or a glob gives."""
    if scheme_of(pattern) in _WEB and "*" in label_of(pattern):
        raise ConfigError(f"A web server cannot be listed, so {label_of(pattern)} needs a range: {{000..099}}.tar.")
    found = []
    for name in expand_braces(pattern, limits) if "{" in pattern and not os.path.exists(pattern) else [pattern]:
        is_glob = has_wildcard(name) and scheme_of(name) not in _WEB and not os.path.exists(name)
        found += _matches(name, limits, storage_options) if is_glob else [name]
    if not found:
        raise ConfigError(f"media_root {label_of(pattern)} matches no .tar, .zip or .tar.gz file. Check the path.")
    return found


def archives_in(folder: str, levels: int, limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
    """Those in a folder, and with 2 `levels` also in its subfolders. A web server shows none, nor do some buckets."""
    if scheme_of(folder) in _WEB:
        return []
    start = (glob.escape(folder) if scheme_of(folder) == "file" else folder).rstrip("/")
    patterns = (start + "/*" * (level + 1) for level in range(levels))
    try:
        return [each for pattern in patterns for each in _matches(pattern, limits, storage_options)]
    except AccessDenied:
        return []


def shows_archives(folder: str) -> bool:
    """Whether a glance finds one in a local folder. Listing all of it may take minutes."""
    if scheme_of(folder) != "file" or not os.access(folder, os.R_OK):
        return False
    with os.scandir(folder) as entries:
        return bool(_archives(entry.name for entry in islice(entries, _ENTRIES_GLANCED_AT)))


def _matches(pattern: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
    if scheme_of(pattern) == "file":
        return sorted(filter(os.path.isfile, _archives(glob.iglob(pattern, recursive=True))))
    return _archives(list_shards(pattern, limits, storage_options))


def _archives(locations: Iterable[str]) -> list[str]:
    return [location for location in locations if name_of(location).lower().endswith(ARCHIVE_SUFFIXES)]
