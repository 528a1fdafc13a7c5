"""Finds where the files that rows name lie: beside them, in another folder, or in archives."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import kind_of_suffix
from flamingo_data.errors import ShardError
from flamingo_data.sources.archives.finding import expand_archives
from flamingo_data.sources.archives.listing import member_names
from flamingo_data.sources.media_root import MediaRoot, OutsidePath, common_folder
from flamingo_data.sources.splits import TRAIN, splits_by_path
from flamingo_data.stores.locations import label_of, name_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import AccessDenied, ObjectFacts, ReadContext
from flamingo_data.tools.inspect.groups import short_form, words_of
from flamingo_data.tools.inspect.listing import Tree, is_within, parent_of

_MOST_PATHS, _MOST_FOLDERS_TRIED = 8, 64
_NAMES_LOOKED_AT = 8


class MediaPlace(NamedTuple):
    """Where a data set's files lie."""

    #: For people.
    words: str
    #: The source's `media_root`; empty if it needs none.
    root: Sequence[str | None] = ()
    #: The folders and the archives that it accounts for.
    claims: Sequence[str] = ()
    #: Why the source cannot be used as it is.
    problem: str = ""


class MediaFinder:
    def __init__(self, root: str, tree: Tree, archives: Sequence[str], homes: Collection[str], limits: Limits) -> None:
        """`archives` are those that hold no samples, and `homes` the folders that hold files of rows."""
        self._root, self._tree, self._archives, self._homes, self._limits = root, tree, archives, homes, limits
        self._first_names = lru_cache(None)(self._read_names)

    def find(self, addresses: Sequence[Any], shards: Sequence[str]) -> MediaPlace:
        """`addresses` are where some rows' paths lead from beside their shards."""
        if outside := [each.location for each in addresses if isinstance(each, OutsidePath)]:
            return self._outside(common_folder(list(map(parent_of, outside))))
        chosen = list(dict.fromkeys(addresses))
        chosen = chosen[:: -(-len(chosen) // _MOST_PATHS)]
        homes = sorted({parent_of(label_of(shard)) for shard in shards}, key=len, reverse=True)
        names = [
            next((label_of(it)[len(home) + 1 :] for home in homes if is_within(label_of(it), home)), it)
            for it in chosen
        ]
        folder, found = None, [each for each in chosen if self._exists(each)]
        if len(found) < len(chosen):
            other, there = self._best_folder(names, shards[0])
            folder, found = (other, there) if len(there) > len(found) else (folder, found)
        archives = self._archives_near(shards[0]) if len(found) < len(chosen) else []
        loose = f"loose in {label_of(folder or parent_of(shards[0]))}"
        claims = [folder or common_folder(list(map(parent_of, found)))] if found else []
        if archives:
            words = f"in {len(archives):,} archive{'s' * (len(archives) > 1)}" + f", and {loose}" * bool(found)
            return MediaPlace(words, [*[folder] * bool(found), *self._patterns(archives)], [*claims, *archives])
        if not found:
            problem = (
                f"Its files, such as {names[0]!r:.100}, were not found. Set media_root to their folder or archives."
            )
            return MediaPlace("not found", problem=problem)
        missing = f", but {len(chosen) - len(found)} of {len(chosen)} that were looked for are missing"
        return MediaPlace(loose + missing * (len(found) < len(chosen)), [folder] if folder else [], claims)

    def holds_media(self, archive: str) -> bool:
        return any(map(kind_of_suffix, self._first_names(archive)))

    def _outside(self, folder: str) -> MediaPlace:
        """For paths that leave the rows' folder. Only the user may trust them with more than was inspected."""
        if is_within(folder, self._root):
            return MediaPlace(f"in {folder}", [None, self._root], [folder])
        problem = f"Its rows name files in {folder}, outside what was inspected. Take it in if you trust them."
        return MediaPlace(f"in {folder}", [None, folder], problem=problem)

    def _best_folder(self, names: Sequence[str], shard: str) -> tuple[str | None, list[str]]:
        """The one that has most of the files, and of equals the one that is named most like the shard."""
        heads = {name.partition("/")[0] for name in names}
        folders = {parent_of(each) for each in self._tree if name_of(each) in heads and each != self._root}
        if not all("/" in name for name in names):
            folders.update(location for location, folder in self._tree.items() if folder.media)
        own = self._tokens(shard)
        ranked = sorted(folders, key=lambda each: (-len(own & self._tokens(each)), len(self._tokens(each)), each))
        best: tuple[str | None, list[str]] = None, []
        for folder in ranked[:_MOST_FOLDERS_TRIED]:
            locations = [each for each in map(MediaRoot([folder]).resolve, names) if isinstance(each, str)]
            if any(map(self._exists, locations[:2])):
                best = max(best, (folder, list(filter(self._exists, locations))), key=lambda each: len(each[-1]))
            if len(best[-1]) == len(names):
                break
        return best

    def _archives_near(self, shard: str) -> list[str]:
        """Those of the nearest folder that has some, leaving out those of data sets in other folders.

        An archive is never searched for the rows' files: it may be huge, and other rows need the other archives.
        """
        folder = parent_of(shard)
        while is_within(folder, self._root):
            foreign = [home for home in self._homes if is_within(home, folder) and not is_within(shard, home)]
            below = [each for each in self._archives if is_within(each, folder)]
            below = [each for each in below if not any(is_within(each, home) for home in foreign)]
            for archives in [each for each in below if parent_of(each) == folder], below:
                kinds = [own for own in _by_words(archives) if self.holds_media(own[0])]
                if found := [archive for own in kinds for archive in own]:
                    return self._without_clashing_splits(found)
            if folder == self._root:
                break
            folder = parent_of(folder)
        return []

    def _without_clashing_splits(self, archives: list[str]) -> list[str]:
        """`val.zip` may have the names that `train.zip` has, and then no row could tell which file it means."""
        splits = dict(zip(archives, splits_by_path(list(map(label_of, archives)), None)))
        own = [each for each in archives if TRAIN in splits[each] or not splits[each]]
        held_out = [each for each in archives if splits[each] and TRAIN not in splits[each]]
        if not (own and held_out):
            return archives
        ours, theirs = ({*map(name_of, self._first_names(some[0]))} for some in (own, held_out))
        return own if ours & theirs else archives

    def _patterns(self, archives: Sequence[str]) -> list[str]:
        expand = partial(expand_archives, limits=self._limits, storage_options=None)
        if len(whole := short_form(archives, expand)) == 1:
            return whole
        return [pattern for own in _by_words(archives) for pattern in short_form(own, expand)]

    def _read_names(self, archive: str) -> list[str]:
        with suppress(ShardError), closing(member_names(archive, ReadContext(self._limits))) as names:
            return list(islice((name for name in names if not name.endswith("/")), _NAMES_LOOKED_AT))
        return []

    def _tokens(self, location: str) -> set[str]:
        return set(re.findall(r"[^\W_]+", location[len(self._root) :].lower()))

    def _exists(self, location: str) -> bool:
        if location.startswith("/"):
            return os.path.exists(location)
        reading = ReadContext(self._limits)
        with suppress(ShardError, AccessDenied), closing(open_bytes(location, reading, None, ObjectFacts())) as file:
            return bool(file.read(0, 1))
        return location in self._tree  # A folder of frames.


def _by_words(archives: Sequence[str]) -> list[list[str]]:
    """Those of one folder that are named alike."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for archive in archives:
        kinds.setdefault((parent_of(archive), words_of(archive)), []).append(archive)
    return list(kinds.values())
