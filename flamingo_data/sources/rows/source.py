"""What all shards of rows share: their keys, and where their paths start."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flamingo_data.sources.archives.members import Archives
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.media_root import MediaRoot
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.sources.rows.records import ByteColumns, RecordMaker
from flamingo_data.sources.source import FileSource
from flamingo_data.stores.locations import beside, label_of, name_of, scheme_of
from flamingo_data.stores.streams import ReadContext

_ENDING = re.compile(r"\.\w+(\.gz|\.zst|\.bz2|\.xz)?$")


class RowSource(FileSource):
    """Shards that are tables. A format reads its rows as dicts, and hands them to the `RecordMaker` from `_maker`."""

    def __init__(
        self,
        locations: Sequence[str],
        storage_options: Mapping[str, Any] | None = None,
        mapping: RowMapping | None = None,
    ) -> None:
        super().__init__(locations, storage_options)
        self._mapping, self._folders = mapping or RowMapping(), _folders_of_namesakes(locations)

    def with_archives(self, archives: Archives, keeps_folders: bool) -> RowSource:
        """The same rows, whose files are looked for in these archives first, or only there."""
        mapping = replace(self._mapping, archives=archives, has_folders=keeps_folders)
        return type(self)(self.locations, self.storage_options, mapping)

    def with_every_column(self) -> RowSource:
        return type(self)(self.locations, self.storage_options, replace(self._mapping, is_read_whole=True))

    def for_digest(self) -> RowSource:
        plain = type(self)(self.locations, self.storage_options, self._mapping.for_digest())
        plain._folders = {}  # A shard's keys must not depend on which others there are.
        return plain

    def is_local(self, shard: int) -> bool:
        return False

    def _maker(self, shard: int, reading: ReadContext, byte_columns: ByteColumns | None = None) -> RecordMaker:
        location = self.locations[shard]
        home = None if scheme_of(location) == "pipe" else beside(location, "")
        starts = [folder for folder in (self._mapping.media_root, home) if folder and self._mapping.has_folders]
        stem = self._folders.get(location, "") + _stem(location)
        root = MediaRoot([*starts[:1], *self._mapping.other_roots], self._mapping.archives)
        files = LooseFiles(reading, self.storage_options, root, starts)
        return RecordMaker(self._mapping, stem, byte_columns or ByteColumns(), files)


def _stem(location: str) -> str:
    return _ENDING.sub("", name_of(location)).replace(".", "_")  # A tar could hold no key with a dot.


def _folders_of_namesakes(locations: Sequence[str]) -> dict[str, str]:
    """For files with one stem, what goes before it in a key: as few of their folders as tell them apart."""
    by_stem: dict[str, list[str]] = {}
    for location in dict.fromkeys(locations):
        by_stem.setdefault(_stem(location), []).append(location)
    folders = {}
    for namesakes in (each for each in by_stem.values() if len(each) > 1):
        paths = {each: label_of(each).replace(".", "_").split("/")[:-1] for each in namesakes}
        depths = range(1, max(map(len, paths.values())) + 1)
        counts = Counter("/".join(path[-depth:]) for path in paths.values() for depth in depths if depth <= len(path))
        for number, (location, path) in enumerate(paths.items()):
            endings = ("/".join(path[-depth:]) for depth in depths)
            # Pipes, and `a.json` beside `a.jsonl`, have only their place in the list.
            folders[location] = next((each for each in endings if counts[each] == 1), f"#{number}") + "/"
    return folders
