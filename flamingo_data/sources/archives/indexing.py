"""Makes the index of a set of archives, unless the machine has it already."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import Limits
from flamingo_data.sources.archives.archive import Archive, naming, use_copies
from flamingo_data.sources.archives.listing import list_members
from flamingo_data.sources.archives.members import ARCHIVE, ENTRIES, FALLBACK, LISTINGS, PLACES, WIDTH, Archives
from flamingo_data.sources.archives.names import TopFolders, images_by_folder, tidy
from flamingo_data.sources.archives.places import PLACE
from flamingo_data.sources.indexes.folder import SUMMARY, IndexFolder, announce
from flamingo_data.sources.indexes.progress import on_all_cores
from flamingo_data.sources.indexes.table import EntrySorter, hashes
from flamingo_data.stores.locations import label_of, name_of
from flamingo_data.stores.streams import ReadContext

_FORMAT = 1
_THREADS = 16
_LEAST_BYTES_OF_PLACES_AT_ONCE = 32_768 * PLACE.size


class _Indexed(NamedTuple):
    """Some members and their folders. The entries' values count from the start of `places` and of `listings`."""

    places: bytes
    member_entries: Any
    listings: bytes
    folder_entries: Any
    example: bytes


class _Waiting(NamedTuple):
    """Members whose archive is not yet listed to its end. Joined, millions of names take little memory."""

    names: bytearray
    places: bytearray


def open_archives(locations: Sequence[str], limits: Limits, storage_options: Mapping[str, Any] | None) -> Archives:
    """Raises a `ConfigError` if one of them is missing or damaged."""
    by_label = {label_of(location): location for location in locations}
    labels = sorted(by_label)
    label = labels[0] + (f" and {len(labels) - 1:,} more" if labels[1:] else "")
    options = dict(storage_options or {})  # Without the cache, which would fill with what is read once.
    with ThreadPoolExecutor(_THREADS) as pool:
        archives = list(pool.map(lambda each: Archive.at(by_label[each], limits, options), labels))
    version = digest([_FORMAT, *(archive.version for archive in archives)], 16)
    folder = IndexFolder(["archives", labels], version, label)
    with folder.locked():
        use_copies(archives, limits, options)
        if not folder.is_made:
            with folder.making() as partial_folder:
                announce(label, partial_folder)
                _write_index(partial_folder, archives, limits, options)
        return folder.held_by(Archives(folder.path, archives, label))


def _write_index(
    folder: Path, archives: Sequence[Archive], limits: Limits, storage_options: Mapping[str, Any] | None
) -> None:
    largest_first = sorted(enumerate(archives), key=lambda numbered: -numbered[-1].stored_bytes)
    total_bytes, example = sum(archive.stored_bytes for archive in archives), b""
    results = on_all_cores("Indexing", partial(_index, limits, storage_options), largest_first, total_bytes)
    with ExitStack() as stack:
        places, listings = (stack.enter_context(open(folder / name, "wb")) for name in (PLACES, LISTINGS))
        sorter = stack.enter_context(closing(EntrySorter(folder, WIDTH)))
        for each in stack.enter_context(closing(results)):
            each.member_entries[:, -1] += np.uint64(places.tell() // PLACE.size)
            each.folder_entries[:, -1] += np.uint64(listings.tell())
            sorter.add(np.concatenate([each.member_entries, each.folder_entries]))
            places.write(each.places)
            listings.write(each.listings)
            example = example or each.example
    with open(folder / ENTRIES, "wb") as entries:
        entries.writelines(sorter.sorted_parts())
    (folder / SUMMARY).write_bytes(example)


def _index(
    limits: Limits, storage_options: Mapping[str, Any] | None, numbered: tuple[int, Archive]
) -> Iterator[_Indexed | int]:
    number, archive = numbered
    tops, waiting, reported = TopFolders(), list[_Waiting](), 0
    with naming(archive.location), closing(archive.open(ReadContext(limits), storage_options)) as source:
        for listed in list_members(source, name_of(archive.location), number, limits):
            tops.note(names := tidy(listed.names))
            if not waiting or len(waiting[-1].places) >= _LEAST_BYTES_OF_PLACES_AT_ONCE:
                waiting.append(_Waiting(bytearray(), bytearray()))
            waiting[-1].names.extend(b"\0".join([*names, b""]))
            waiting[-1].places.extend(listed.places)
            done = int(listed.progress * archive.stored_bytes)
            yield done - reported
            reported = done
    while waiting:
        joined, places = map(bytes, waiting.pop())
        yield _indexed(joined.split(b"\0")[:-1], places, number, tops)
    yield archive.stored_bytes - reported


def _indexed(names: list[bytes], places: bytes, archive: int, tops: TopFolders) -> _Indexed:
    def entries(keys: list[bytes], numbers: Any) -> Any:
        parts = []
        for aliases, are_fallbacks in tops.aliases(keys):
            values = numbers.astype(np.uint64) + np.uint64(ARCHIVE * archive + FALLBACK * are_fallbacks)
            parts.append(np.column_stack([hashes(aliases), values])[np.fromiter(map(bool, aliases), bool)])
        return np.concatenate(parts)

    folders = images_by_folder(names)
    lengths = np.fromiter(map(len, folders.values()), int) + 1
    return _Indexed(
        places,
        entries(names, np.arange(len(names))),
        b"\0".join([*folders.values(), b""]),
        entries(list(folders), lengths.cumsum() - lengths),
        tops.example,
    )
