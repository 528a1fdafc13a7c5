"""The folders of Arrow files that `datasets` writes: with `save_to_disk`, and as its cache."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from flamingo_data.common import checks
from flamingo_data.sources.media_root import locate
from flamingo_data.sources.splits import TRAIN, Splits
from flamingo_data.stores.locations import beside, label_of, name_of
from flamingo_data.stores.opening import read_small_file
from flamingo_data.stores.streams import AccessDenied, ReadContext

# What `map`, `filter` and `shuffle` leave beside a data set's own files.
_DERIVED = re.compile(r"cache-[0-9a-f]+(?:_\w+)?\.arrow")
_CACHED = re.compile(r".*-([\w.]+?)(?:-\d{5}-of-\d{5})?\.arrow")


def is_derived(name: str) -> bool:
    return _DERIVED.fullmatch(name.rpartition("/")[2]) is not None


class DatasetFolders:
    def __init__(self, reading: ReadContext, storage_options: Mapping[str, Any] | None) -> None:
        self._reading, self._storage_options = reading, storage_options
        self._split_names: dict[str, list[str]] = {}

    def saved(self, folder: str, split: str | None) -> list[str]:
        """The files of a saved `Dataset`, or of one split of a `DatasetDict`. Empty for any other folder."""
        if splits := self._listed(locate(folder, "dataset_dict.json"), "splits"):
            folder = locate(folder, checks.choice("split", split or (TRAIN if splits[1:] else splits[0]), splits))
        files = self._listed(locate(folder, "state.json"), "_data_files")
        return [locate(folder, name_of(str(each.get("filename")))) for each in files if isinstance(each, dict)]

    def cached_splits(self, location: str) -> Splits | None:
        """The split of a file in the cache, which may have any name. None for any other file."""
        if not (match := _CACHED.fullmatch(name_of(location))):
            return None
        if (folder := beside(label_of(location), "")) not in self._split_names:
            self._split_names[folder] = self._listed(beside(location, "dataset_info.json"), "splits")
        return Splits([match[1]]) if match[1] in self._split_names[folder] else None

    def _listed(self, location: str, key: str) -> list[Any]:
        with suppress(AccessDenied, ValueError, RecursionError, LookupError, TypeError):
            return list(json.loads(read_small_file(location, self._reading, self._storage_options) or b"")[key])
        return []
