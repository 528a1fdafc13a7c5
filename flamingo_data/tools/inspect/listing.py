"""Lists a folder and those below it, here or in a store, without going through millions of images."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import kind_of_suffix
from flamingo_data.stores.locations import scheme_of
from flamingo_data.stores.object_stores import list_folder

_MOST_FOLDERS = 20_000
_MOST_MEDIA_IN_A_FOLDER = 100_000
# After so many subfolders of nothing but media, the others are taken to be alike.
_MOST_MEDIA_SUBFOLDERS = 32
_SIDECARS = (".txt", ".json", ".caption")


@dataclass
class Folder:
    #: The locations of its files, but for hidden ones, media and their sidecars.
    files: list[str] = field(default_factory=list)
    #: Its images, videos and sounds, by kind.
    media: Counter[str] = field(default_factory=Counter)
    #: Texts that are named like one of those.
    sidecars: int = 0
    is_energon: bool = False
    #: False if some or all of it was not listed.
    is_whole: bool = False


#: By location, without a slash at the end.
Tree = dict[str, Folder]


def list_tree(root: str, limits: Limits) -> Tree:
    """Level by level, so that a bound leaves out the deepest folders."""
    tree, waiting = {root: Folder()}, deque([root])
    media_folders: Counter[str] = Counter()
    visited: set[str] = set()
    while waiting and len(visited) < _MOST_FOLDERS:
        location = waiting.popleft()
        parent, real = parent_of(location), os.path.realpath(location) if scheme_of(root) == "file" else location
        if media_folders[parent] >= _MOST_MEDIA_SUBFOLDERS:
            continue
        tree[location], below = _listed(location, limits)
        if real in visited:  # A link. Media may be wanted under either name, but data is there only once.
            tree[location].files, tree[location].is_energon, below = [], False, []
        visited.add(real)
        media_folders[parent] += bool(tree[location].media and not tree[location].files)
        tree.update({each: Folder() for each in below})
        waiting += below
    return tree


def parent_of(location: str) -> str:
    return location.rpartition("/")[0]


def is_within(location: str, folder: str) -> bool:
    return f"{location}/".startswith(f"{folder}/")


def _listed(location: str, limits: Limits) -> tuple[Folder, list[str]]:
    folder, below, others, stems, media = Folder(), [], [], set(), 0
    with suppress(PermissionError, FileNotFoundError):
        for name, is_folder in _entries(location, limits):
            if name.startswith(".") or name == "__MACOSX":
                folder.is_energon |= name == ".nv-meta"
            elif is_folder:
                below.append(f"{location}/{name}")
            elif "." in name and (kind := kind_of_suffix(name)):
                folder.media[kind] += 1
                stems.add(name.rpartition(".")[0])
                if (media := media + 1) == _MOST_MEDIA_IN_A_FOLDER and scheme_of(location) != "file":
                    break
            else:
                others.append(name)
        else:
            folder.is_whole = True
    own = [name for name in others if not (name.endswith(_SIDECARS) and name.rpartition(".")[0] in stems)]
    folder.files, folder.sidecars = [f"{location}/{name}" for name in sorted(own)], len(others) - len(own)
    return folder, sorted(below)


def _entries(location: str, limits: Limits) -> Iterator[tuple[str, bool]]:
    if scheme_of(location) != "file":
        yield from list_folder(location, limits, None)
        return
    with os.scandir(location or "/") as entries:
        yield from ((entry.name, entry.is_dir()) for entry in entries)
