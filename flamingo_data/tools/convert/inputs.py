"""Expands what users write for a converter's input files."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.patterns import expand_braces
from flamingo_data.stores.locations import label_of, scheme_of


def find_inputs(patterns: Sequence[str], extensions: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The files that names, brace patterns and globs match or that folders hold, and the names that match none."""
    found: dict[str, str] = {}
    missing = []
    for pattern in map(os.path.expanduser, patterns):
        if scheme_of(pattern) != "file":
            raise ConfigError(f"Cannot convert {label_of(pattern)}: the input must be a local file. Download it first.")
        for name in [pattern] if os.path.exists(pattern) else expand_braces(pattern, Limits()):
            paths = _matches(name, extensions)
            missing += [] if paths else [name]
            for path in paths:
                if not os.path.isfile(path):
                    raise ConfigError(f"{path} is not a regular file. The input is read twice, so save it as a file.")
                found.setdefault(os.path.realpath(path), path)
    if not found:
        raise ConfigError(f"There is no {' or '.join(extensions)} file at {patterns[0]}. Check the path.")
    return list(found.values()), missing


def _matches(name: str, extensions: tuple[str, ...]) -> list[str]:
    if os.path.isdir(name):
        paths = glob.glob(os.path.join(glob.escape(name), "*"))
        paths = [path for path in paths if path.lower().removesuffix(".gz").endswith(extensions)]
    elif os.path.exists(name):
        return [name]
    else:
        paths = glob.glob(name, recursive=True)
    return sorted(filter(os.path.isfile, paths), key=_with_padded_numbers)


def _with_padded_numbers(path: str) -> tuple[str, str]:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path), path
