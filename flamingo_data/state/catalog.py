"""A source's shard names in a compact form for the state, and how they are matched to a later list."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from flamingo_data.errors import StateError
from flamingo_data.order.slices import REMOVED

_NUMBER = re.compile(r"[0-9]{1,18}")


class _NumberedNames(NamedTuple):
    """Consecutive names that differ only in a rising number. `first` is that number with its leading zeros."""

    head: str
    first: str
    length: int
    tail: str


def catalog_of(paths: Sequence[str]) -> list[Any]:
    """Compress shard paths for a state.

    The first entry is the name of the deepest folder that all share, and the rest are names below it. A run of numbered
    names is one entry: [head, first, count, tail].
    """
    folders = zip(min(paths).split("/")[:-1], max(paths).split("/")[:-1])
    root = "/".join(first for first, _ in takewhile(lambda pair: eq(*pair), folders))
    names, place = [path[len(root) + bool(root) :] for path in paths], 0
    catalog: list[Any] = [root.rpartition("/")[2]]
    while place < len(names):
        runs = (_run(names, place, number) for number in _NUMBER.finditer(names[place]))
        longest = max(runs, key=lambda run: run.length, default=None)
        catalog.append(list(longest) if longest and longest.length > 1 else names[place])
        place += longest.length if longest else 1
    return catalog


def names_in(catalog: Sequence[Any]) -> list[str]:
    """Expand a catalog into its shards' names below their common folder."""
    names: list[str] = []
    _, *entries = catalog
    for entry in entries:
        if isinstance(entry, str):
            names.append(entry)
        else:
            head, first, count, tail = entry
            names += [f"{head}{int(first) + step:0{len(first)}}{tail}" for step in range(count)]
    return names


def new_numbers(catalog: Sequence[Any], paths: Sequence[str]) -> list[int]:
    """For each shard of the catalog, its place in `paths`, or `REMOVED`. The data may have moved as well."""
    (folder, *_), names = catalog, names_in(catalog)
    numbers = _matched([f"{folder}/{name}" for name in names], paths)
    return numbers if max(numbers) != REMOVED else _matched(names, paths)


def _run(names: Sequence[str], start: int, number: re.Match[str]) -> _NumberedNames:
    head, tail = names[start][: number.start()], names[start][number.end() :]
    first, width, count = int(number[0]), len(number[0]), 1
    while start + count < len(names) and names[start + count] == f"{head}{str(first + count).zfill(width)}{tail}":
        count += 1
    return _NumberedNames(head, number[0], count, tail)


def _matched(endings: Sequence[str], paths: Sequence[str]) -> list[int]:
    """For each ending, the place of the path that has it, or `REMOVED`.

    A shard that is listed twice is matched twice.
    """
    places: dict[str, deque[int]] = {}
    wanted, depths = set(endings), sorted({ending.count("/") + 1 for ending in endings}, reverse=True)
    for place, path in enumerate(paths):
        parts = path.split("/")
        if ending := next(filter(wanted.__contains__, ("/".join(parts[-depth:]) for depth in depths)), None):
            found = places.setdefault(ending, deque())
            if found and paths[found[0]] != path:
                raise StateError(
                    f"Cannot resume: the state's shard {ending} could be {paths[found[0]]} or {path}. Add the new "
                    "folder as a source of its own."
                )
            found.append(place)
    return [places[ending].popleft() if places.get(ending) else REMOVED for ending in endings]
