"""Turns what users write for their shards into a list of locations."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Union
from urllib.parse import unquote

import braceexpand

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.stores.drivers import import_driver
from flamingo_data.stores.locations import PIPE, TAR_SUFFIXES, has_wildcard, label_of, name_of, scheme_of, split_joined
from flamingo_data.stores.object_stores import list_shards

ShardSpec = Union[str, "os.PathLike[str]", Iterable[Union[str, "os.PathLike[str]"]]]

_LINES_SUFFIXES = tuple(name + packing for name in (".jsonl", ".ndjson") for packing in ("", ".gz", ".zst"))
JSON_SUFFIXES = (*_LINES_SUFFIXES, ".json", ".json.gz", ".json.zst")
CSV_SUFFIXES = tuple(name + packing for name in (".csv", ".tsv") for packing in ("", ".gz", ".zst"))
ARROW_SUFFIXES = (".arrow", ".feather")
# A folder gives the first of these kinds that it holds: img2dataset puts a table beside each tar.
_KINDS = (TAR_SUFFIXES, (".parquet",), _LINES_SUFFIXES, ARROW_SUFFIXES, CSV_SUFFIXES)
_SHARD_SUFFIXES = sum(_KINDS, ())

_MOST_NAMES_LOOKED_AT = 1000
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_ONE_RANGE = re.compile(r"([^{}\\]*)\{([0-9]{1,18})\.\.([0-9]{1,18})\}([^{}\\]*)")
_MISTYPED_RANGE = re.compile(r"\{\s*(\d+)\s*(?:[-:.…]|\.{3,}|\s\.\.|\.\.\s)\s*(\d+)\s*\}")
_BRACE_TOKEN = re.compile(r"\\.|\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}|\{([A-Za-z])\.\.([A-Za-z])[^{}]*\}|[{},]")


def expand_shards(spec: ShardSpec, limits: Limits, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """Expand brace patterns, globs and folders, given singly, in a list or joined with `::`.

    Local names come back absolute, so no name found in a folder can pass for a `pipe:` command.
    """
    return expand_patterns(patterns_of(spec), limits, storage_options)


def expand_patterns(patterns: Iterable[str], limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
    """Takes what `patterns_of` gave, so that a path's name is never searched for `::` or variables."""
    locations: list[str] = []
    for pattern in patterns:
        if "{" in pattern and not os.path.exists(pattern):
            names = expand_braces(pattern, limits, already=len(locations))
        else:
            names = [pattern]
        scheme = scheme_of(pattern)
        if scheme in ("http", "https"):
            _check_web_pattern(pattern)
        elif scheme not in ("file", "pipe"):
            import_driver(pattern)  # A missing extra shows now, and not at the first batch.
        if scheme in ("pipe", "http", "https"):
            locations += names
        elif pattern[0] != "{" and _names_files(pattern, names, limits, storage_options):
            # The common case needs no look at each of its many names.
            root = "" if scheme != "file" or pattern[0] == "/" else os.path.join(os.getcwd(), "")
            locations += [root + name.removeprefix("./") for name in names] if root else names
        else:
            for name in names:
                locations += _resolve(name, limits, storage_options)
        _check_count(len(locations), limits)
    if not locations:
        raise ConfigError("No shards were given. Pass a pattern such as '/data/{00000..00099}.tar', or a folder.")
    return locations


def patterns_of(spec: ShardSpec) -> Iterable[str]:
    items = spec if isinstance(spec, Iterable) and not isinstance(spec, (str, bytes, Mapping)) else [spec]
    for item in items:
        if isinstance(item, os.PathLike):
            yield os.path.abspath(os.path.expanduser(item))
        elif isinstance(item, str):
            for part in split_joined(item):
                yield _anchored(_substitute(part))
        else:
            raise ConfigError(f"Shards must be a pattern, a path or a list of them, not a {type(item).__name__}.")


def _substitute(pattern: str) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1]
        if f"WDS_{name}" in os.environ:  # webdataset's convention
            return os.environ[f"WDS_{name}"]
        if pattern.startswith(PIPE):
            return match[0]
        if name not in os.environ:
            raise ConfigError(f"The shard pattern uses ${{{name}}}, but neither {name} nor WDS_{name} is set.")
        return os.environ[name]

    return _VARIABLE.sub(value, pattern)


def _anchored(pattern: str) -> str:
    if pattern.startswith("file:"):
        path = unquote(pattern[len("file:") :]).removeprefix("//localhost")
        return "/" + path.lstrip("/") if path.startswith("/") else os.path.abspath(path)
    return os.path.expanduser(pattern)


def expand_braces(pattern: str, limits: Limits, already: int = 0) -> list[str]:
    if typo := _MISTYPED_RANGE.search(pattern):
        raise ConfigError(f"{typo[0]} in the shard pattern is no range. Write it as {{{typo[1]}..{typo[2]}}}.")
    _check_count(already + _count_expansions(pattern), limits)
    if match := _ONE_RANGE.fullmatch(pattern):  # The usual form, at a quarter of braceexpand's cost.
        head, first, last, tail = match.groups()
        width = len(first)
        if int(first) <= int(last) and (width == len(last) or (width == 1 and last[0] != "0")):
            return [f"{head}{str(number).zfill(width)}{tail}" for number in range(int(first), int(last) + 1)]
    try:
        return list(braceexpand.braceexpand(pattern))
    except (ValueError, RecursionError):
        raise ConfigError(
            f"The braces in {label_of(pattern)} do not pair up. Write a range as {{00000..00099}}."
        ) from None


def _count_expansions(pattern: str) -> int:
    """Count without expanding, because braceexpand holds a whole range in memory."""
    # The names in the finished alternatives of the innermost open brace, and those in its current one.
    finished, current, outer = 0, 1, list[tuple[int, int]]()
    for token in _BRACE_TOKEN.finditer(pattern):
        first, last, step, first_letter, last_letter = token.groups()
        if first:
            current *= abs(int(last[:30]) - int(first[:30])) // max(1, int((step or "1")[:30])) + 1
        elif first_letter:
            current *= abs(ord(last_letter) - ord(first_letter)) + 1
        elif token[0] == "{":
            outer.append((finished, current))
            finished, current = 0, 1
        elif token[0] == "," and outer:
            finished, current = finished + current, 1
        elif token[0] == "}" and outer:
            inner = finished + current
            finished, current = outer.pop()
            current *= inner
    _, count = outer[0] if outer else (finished, current)
    return count


def _check_count(count: int, limits: Limits) -> None:
    if count > limits.shards:
        amount = f"{count:,}" if count < 10**18 else "countless"
        raise ConfigError(limits.exceeded("shards", f"The pattern names {amount} shards") + ".")


def _check_web_pattern(pattern: str) -> None:
    path = pattern.partition("?")[0]
    if "*" in path or path.endswith("/"):
        raise ConfigError(f"A web server cannot be listed, so {label_of(pattern)} needs a range: {{00000..00099}}.tar.")


def _names_files(pattern: str, names: list[str], limits: Limits, storage_options: Mapping[str, Any] | None) -> bool:
    """As opposed to folders or globs. Many names with an unknown suffix are taken to be what the first one is."""
    if _is_one_file(pattern):
        return not _is_folder_of_parts(names[0])
    if len(names) <= _MOST_NAMES_LOOKED_AT or has_wildcard(pattern):
        return False
    return [name_of(found) for found in _resolve(names[0], limits, storage_options)] == [name_of(names[0])]


def _is_one_file(name: str) -> bool:
    return name.endswith(_SHARD_SUFFIXES) and not has_wildcard(name)


def _is_folder_of_parts(name: str) -> bool:
    """Spark and Dask write a table as a folder with a file's name."""
    return name.endswith((".parquet", ".jsonl", ".csv")) and os.path.isdir(name)


def _resolve(name: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
    scheme, is_one_file = scheme_of(name), _is_one_file(name) and not _is_folder_of_parts(name)
    if scheme in ("pipe", "http", "https"):
        return [name]
    if scheme != "file":
        found = [name] if is_one_file else list_shards(name, limits, storage_options)
        if found != [name] and (name.endswith("*") or not has_wildcard(name)):
            found = _of_one_kind(found)
    elif not is_one_file and os.path.isdir(name):
        found = shards_in_folder(name, limits, storage_options)
    elif is_one_file or os.path.exists(name) or not has_wildcard(name):
        found = [os.path.abspath(name)]
    else:
        found = _local_glob(name)
    if not found:
        raise ConfigError(
            f"{label_of(name)} holds no .tar, .parquet, .jsonl, .arrow or .csv file. Check the path; "
            "for shards in subfolders write 'folder/**/*.tar'."
        )
    return found


def shards_in_folder(folder: str, limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
    """On a mount, or in a store that can be listed."""
    if scheme_of(folder) == "file":
        return _local_glob(os.path.join(glob.escape(folder), "*"))
    return _of_one_kind(list_shards(folder, limits, storage_options))


def _local_glob(pattern: str) -> list[str]:
    paths = sorted(map(os.path.abspath, glob.glob(pattern, recursive=True)))
    if paths and _is_folder_of_parts(paths[0]):
        inside = (
            _local_glob(os.path.join(glob.escape(path), "*")) if os.path.isdir(path) else [path] for path in paths
        )
        paths = list(dict.fromkeys(part for parts in inside for part in parts))
    return _of_one_kind(paths) if pattern.endswith("*") else paths


def _of_one_kind(names: list[str]) -> list[str]:
    kinds = ([name for name in names if name.lower().endswith(suffixes)] for suffixes in _KINDS)
    return next(filter(None, kinds), [])
