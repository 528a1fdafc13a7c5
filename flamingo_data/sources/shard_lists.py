"""A local file that lists shards, one on each line or as a JSON list."""

from __future__ import annotations

import os

from flamingo_data.errors import ConfigError
from flamingo_data.files import read_text_file
from flamingo_data.limits import Limits
from flamingo_data.sources.tables.cells import structured
from flamingo_data.stores.locations import scheme_of

_SUFFIXES = (".txt", ".lst", ".list", ".json")


def listed_shards(pattern: str, limits: Limits) -> list[str] | None:
    """The patterns in the file, with relative ones anchored beside it. None if `pattern` names no such file."""
    if not (pattern.lower().endswith(_SUFFIXES) and os.path.isfile(pattern)):
        return None
    text = read_text_file(pattern, limits.text_bytes)
    entries = structured(text) if text.lstrip().startswith(("[", '{"', "{\n")) else text.splitlines()
    if not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
        raise ConfigError(f"{pattern} is no list of shards. Write one on each line, or a JSON list of names.")
    names = [name for name in map(str.strip, entries) if name and not name.startswith("#")]
    if not names:
        raise ConfigError(f"{pattern} lists no shards.")
    if any(scheme_of(name) == "pipe" for name in names):
        raise ConfigError(f"{pattern} lists a pipe: command. A list may come from anyone, so put that in the config.")
    folder = os.path.dirname(os.path.abspath(pattern))
    return [_beside(folder, name) if scheme_of(name) == "file" else name for name in names]


def _beside(folder: str, name: str) -> str:
    return os.path.join(folder, os.path.expanduser(name.removeprefix("file://").replace("\\", "/")))
