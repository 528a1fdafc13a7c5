"""A source's `media_root`: which of its entries are folders and which archives, and whether it fits the rows."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.archives.finding import archives_in, expand_archives, names_archives, shows_archives
from flamingo_data.sources.archives.indexing import open_archives
from flamingo_data.sources.manifest import ManifestSource
from flamingo_data.sources.media_probe import check_files_exist, check_media_paths, share_found
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.stores.locations import label_of, scheme_of

S = TypeVar("S", RowSource, ManifestSource)

# With so many of the files loose, a folder's archives are taken for what those were unpacked from.
_SHARE_OF_AN_UNPACKED_FOLDER = 0.85


def check_folder(key: str, folder: str | None) -> None:
    if folder and scheme_of(folder) == "pipe":
        raise ConfigError(f"{key} must be a folder or a store's address, not a pipe.")
    if folder and names_archives(folder):
        raise ConfigError(f"{key} {label_of(folder)} names archives. Give them as media_root.")
    if folder and scheme_of(folder) == "file" and not os.path.isdir(folder):
        kinds = ", nor a .tar, .zip, .tar.gz or .tar.zst" if key == "media_root" else ""
        raise ConfigError(f"{key} {folder} is not a folder{kinds}. Check the path.")


class MediaRootSetting:
    def __init__(self, setting: str | list[str | None] | None) -> None:
        entries = setting if isinstance(setting, list) else [setting]
        self._patterns = [each for each in entries if each and scheme_of(each) != "pipe" and names_archives(each)]
        folders = [each for each in entries if each not in self._patterns]
        for folder in folders:
            check_folder("media_root", folder)
        first, *others = folders or [None]
        #: Where paths start, which with None is beside the rows, and the other folders in which they may end.
        self.start, self.others = first, tuple(filter(None, others))
        self.is_set, self._has_folders = any(entries), bool(folders)

    def applied(
        self,
        source: S,
        folders: Sequence[str | None],
        limits: Limits,
        storage_options: Mapping[str, Any] | None,
        keeps_folders: bool = False,
    ) -> S:
        """The source with the archives, once its first rows are checked. `folders` are those that it has now."""
        named = [each for pattern in self._patterns for each in expand_archives(pattern, limits, storage_options)]
        archives = None
        if locations := named or self._in_folders(source, limits, storage_options):
            archives = open_archives(locations, limits, storage_options)
            source = source.with_archives(archives, keeps_folders or self._has_folders)
        check_media_paths(source, [*folders, *self._patterns], limits)
        if self.is_set:
            check_files_exist(source, archives, limits)
        return source

    def _in_folders(self, source: S, limits: Limits, storage_options: Mapping[str, Any] | None) -> list[str]:
        """The folders' archives, unless the rows' files lie loose there."""
        if not (folders := list(filter(None, [self.start, *self.others]))):
            return []
        share = share_found(source, limits, searches=any(map(shows_archives, folders)))
        if share is not None and share >= _SHARE_OF_AN_UNPACKED_FOLDER:
            return []
        levels = 2 if share == 0 else 1  # The subfolders of loose files may take minutes to list.
        return [each for folder in folders for each in archives_in(folder, levels, limits, storage_options)]
