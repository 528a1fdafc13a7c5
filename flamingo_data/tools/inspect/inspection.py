"""All of `inspect`: list a place, try each group of its files, and say what is left over."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Callable

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, ShardError, StoreError
from flamingo_data.sources.archives.finding import ARCHIVE_SUFFIXES
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.formats import format_of
from flamingo_data.sources.media_root import common_folder
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.locations import TAR_SUFFIXES, has_wildcard, label_of, name_of, scheme_of
from flamingo_data.tools.inspect.data_sets import Placed, from_energon, from_files
from flamingo_data.tools.inspect.findings import DataSet, Inspection, Unplaced
from flamingo_data.tools.inspect.groups import MOST_SEPARATE, FileGroup, group_files, stem_of
from flamingo_data.tools.inspect.layout import UnknownLayoutError
from flamingo_data.tools.inspect.listing import Folder, Tree, is_within, list_tree, parent_of
from flamingo_data.tools.inspect.media import MediaFinder

_THREADS = 8
# What the hub, timm, img2dataset, `datasets`, Spark and `convert` leave beside the data.
_BOOKKEEPING = re.compile(
    r"_[^.]*|(readme|licen[sc]e)(\.txt)?|.*\.(md|crc|idx|lock)|.*_stats\.json|cache-.*\.arrow"
    r"|(_info|sizes|state|dataset_infos?|dataset_dict)\.json",
    re.IGNORECASE,
)
_OF_A_MODEL = frozenset({"tokenizer_config.json", "preprocessor_config.json", "processor_config.json"})
_LOOSE_PAIRS = "Media with a text beside each. 'flamingo-data convert pairs' packs images and captions into shards."
_HUB_PAGE = re.compile(r"https://huggingface\.co/datasets/([^/?]+/[^/?]+)/?")


def inspect_path(path: str, limits: Limits | None = None, on_group: Callable[[int], object] = bool) -> Inspection:
    """`path` is a folder, here or in a store, or anything that `shards` takes. The media of those is sought nearby."""
    limits = limits or Limits()
    if scheme_of(path) == "pipe":
        raise ConfigError("A pipe cannot be inspected, since it may work only once. Name the files themselves.")
    if page := _HUB_PAGE.fullmatch(path):
        path = f"hf://datasets/{page[1]}"
    root, tree, named = _listing(path, limits)
    inspector = _Inspector(root, tree, named, limits, on_group)
    inspector.run()
    return Inspection(label_of(path), inspector.data_sets(), inspector.unplaced)


def _listing(path: str, limits: Limits) -> tuple[str, Tree, list[str] | None]:
    """The folder with all that is below it, and the files if `path` names some."""
    is_local, is_web = scheme_of(path) == "file", scheme_of(path) in ("http", "https")
    place = os.path.abspath(os.path.expanduser(path.removeprefix("file://"))) if is_local else path.rstrip("/")
    is_pattern = has_wildcard(place) or "{" in place or "::" in place
    if is_local and not (is_pattern or os.path.exists(place)):
        hub = f" For the hub, write hf://datasets/{path}." if re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", path) else ""
        raise ConfigError(f"There is no {path}. Check the path.{hub}")
    if os.path.isdir(place) if is_local else not (is_web or is_pattern or is_shard(place)):
        tree = list_tree(place.rstrip("/"), limits)
        if is_local or len(tree) > 1 or any(folder.files or folder.media for folder in tree.values()):
            return place.rstrip("/"), tree, None
    named = list(open_shards(path, limits).locations)
    root = common_folder([parent_of(label_of(each)) for each in named]).rstrip("/")
    return root, {root: Folder(is_whole=True)} if is_web else list_tree(root, limits), named


def is_shard(location: str) -> bool:
    with suppress(ConfigError):
        return name_of(location).lower().endswith(TAR_SUFFIXES) or format_of(location) is not TarSource
    return False


class _Inspector:
    def __init__(
        self, root: str, tree: Tree, named: list[str] | None, limits: Limits, on_group: Callable[[int], object]
    ) -> None:
        self._root, self._tree, self._named, self._limits, self._on_group = root, tree, named, limits, on_group
        self._energon = [location for location, folder in tree.items() if folder.is_energon and named is None]
        models = [at for at, it in tree.items() if at != root and not _OF_A_MODEL.isdisjoint(map(name_of, it.files))]
        folders = (folder for location, folder in tree.items() if location not in models)
        files = [file for folder in folders for file in folder.files]
        self._infos = [file for file in files if _BOOKKEEPING.fullmatch(name_of(file))]
        self._files = [
            file
            for file in files
            if not (_BOOKKEEPING.fullmatch(name_of(file)) or any(is_within(file, each) for each in self._energon))
        ]
        self._placed: list[Placed] = []
        self.unplaced = [
            Unplaced(f"{label_of(each)}/", 0, "It holds a model or a tokenizer.") for each in models if not named
        ]

    def run(self) -> None:
        """Tars come first, since those that hold no samples may hold the media of rows."""
        for folder in self._energon:
            name = folder[len(self._root) + 1 :] or name_of(self._root)
            self._keep([folder], self._attempt(partial(from_energon, name, folder, self._limits)))
        shards = self._named or list(filter(is_shard, self._files))
        tars = [file for file in shards if format_of(file) is TarSource]
        refused = self._try(tars, None)
        used = set(tars).difference(file for group, _ in refused for file in group.every_file)
        # img2dataset puts a table of each tar's metadata beside it.
        stems = {(parent_of(file), stem_of(file)) for file in used}
        rows = [f for f in shards if format_of(f) is not TarSource and (parent_of(f), stem_of(f)) not in stems]
        archives = [f for f in self._files if name_of(f).lower().endswith(ARCHIVE_SUFFIXES) and f not in used]
        finder = MediaFinder(self._root, self._tree, archives, set(map(parent_of, rows)), self._limits)
        refused += self._try(rows, finder)
        claims = {claim for placed in self._placed for claim in placed.claims}
        for group, why in refused:
            self._keep([file for file in group.every_file if file not in claims], why)
        if self._named is None:
            self.unplaced += self._left_over(claims)

    def data_sets(self) -> list[DataSet]:
        """Each with a name of its own."""
        found, seen = [], Counter[str]()
        for data_set in sorted((placed.data_set for placed in self._placed), key=lambda each: each.name):
            seen[data_set.name] += 1
            number = f" {seen[data_set.name]}" if seen[data_set.name] > 1 else ""
            found.append(replace(data_set, name=data_set.name + number))
        return found

    def _try(self, files: Sequence[str], finder: MediaFinder | None) -> list[tuple[FileGroup, str]]:
        """Keeps the groups that are data sets, and returns the others, each with the reason."""
        groups, refused = group_files(files, self._root, self._infos, self._limits), []
        with ThreadPoolExecutor(_THREADS) as pool:
            for results in pool.map(partial(self._together_or_apart, finder=finder), groups):
                self._placed += [result for _, result in results if isinstance(result, Placed)]
                refused += [(group, result) for group, result in results if isinstance(result, str)]
                self._on_group(1)
        return refused

    def _together_or_apart(self, group: FileGroup, finder: MediaFinder | None) -> list[tuple[FileGroup, Placed | str]]:
        """A few files of rows that only differ in a number may still differ in their layout, or in their media."""
        whole = self._attempt(partial(from_files, group, finder, self._limits))
        is_plain = isinstance(whole, Placed) and not (whole.data_set.skipped or "media_root" in whole.data_set.source)
        if is_plain or not finder or not 1 < len(group.files) <= MOST_SEPARATE:
            return [(group, whole)]
        parts = [FileGroup(f"{group.name}/{stem_of(file)}", {group.split: [file]}) for file in group.files]
        results = [self._attempt(partial(from_files, part, finder, self._limits)) for part in parts]
        kinds = {
            (each.data_set.task, str(each.data_set.source.get("media_root"))) if isinstance(each, Placed) else None
            for each in results
        }
        return [(group, whole)] if len(kinds) == 1 else list(zip(parts, results))

    def _keep(self, files: Sequence[str], result: Placed | str) -> None:
        if isinstance(result, Placed):
            self._placed.append(result)
        elif files:
            self.unplaced.append(Unplaced(label_of(files[0]), len(files), result))

    def _left_over(self, claims: set[str]) -> Iterator[Unplaced]:
        by_ending: dict[str, list[str]] = {}
        for file in self._files:
            if not (file in claims or is_shard(file)):
                by_ending.setdefault(os.path.splitext(file)[1].lower(), []).append(file)
        for ending, files in by_ending.items():
            why = "No data set's rows name files in it." if ending == ".zip" else "No source reads such files."
            yield Unplaced(label_of(files[0]), len(files), why)
        folders = [claim for claim in claims if claim in self._tree]
        free = {at: folder for at, folder in self._tree.items() if not any(is_within(at, each) for each in folders)}
        for has_captions, why in (True, _LOOSE_PAIRS), (False, "Media that no data set's first rows name."):
            if some := [at for at, folder in free.items() if folder.media and bool(folder.sidecars) == has_captions]:
                yield Unplaced(f"{label_of(some[0])}/", sum(sum(free[at].media.values()) for at in some), why)
        if some := [at for at, folder in free.items() if not folder.is_whole]:
            yield Unplaced(f"{label_of(some[0])}/", 0, f"{len(some):,} folders were not listed, or not to their end.")

    def _attempt(self, make: Callable[[], Placed]) -> Placed | str:
        """The data set, or why the files are none."""
        try:
            return make()
        except ShardError as error:
            return f"It cannot be read ({error.reason}): {error.detail}"
        except StoreError as error:
            if scheme_of(self._root) != "file":  # Every other file would wait as long for the same answer.
                raise
            return str(error)
        except (ConfigError, UnknownLayoutError) as error:
            return str(error)
