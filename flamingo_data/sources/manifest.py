"""Clips and images read in place. A run of a manifest's rows acts as a shard."""

from __future__ import annotations

import copy
import errno
import itertools
import os
import pickle
import stat
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

from flamingo_data.common.media_types import IMAGE_SUFFIXES, SIGNATURE_BYTES, VIDEO_SUFFIXES, suffix_by_content
from flamingo_data.errors import BadSample, ConfigError, StoreError
from flamingo_data.sources.archives.members import Archives, MemberPath
from flamingo_data.sources.loose_files import LooseFiles
from flamingo_data.sources.manifest_rows import MEASURED_CAPTIONS
from flamingo_data.sources.media_root import MediaRoot, OutsidePath, file_name
from flamingo_data.sources.records import Record
from flamingo_data.sources.rows.values import as_json
from flamingo_data.sources.source import Source
from flamingo_data.sources.vocabulary import CAPTION_FIELDS
from flamingo_data.stores.locations import scheme_of
from flamingo_data.stores.streams import ReadContext

#: What the members of a preference pair's rejected half start with, as in `rejected.mp4`.
REJECTED = "rejected."

__all__ = ["REJECTED", "VIDEO_SUFFIXES", "LocalPath", "ManifestSource"]

_NO_SUCH_NAME = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, None)


class LocalPath(bytes):
    """The `path` member of a row whose clip stays on disk. A tar's members are never of this type."""

    def path(self) -> Path:
        return Path(os.fsdecode(self))


class ManifestSource(Source):
    """A record's key is its row's number. Its members are `json` (the row), `txt` (a lone caption) and its file."""

    def __init__(
        self,
        name: str,
        rows: Iterable[tuple[str, dict[str, Any]]],
        rows_per_shard: int,
        root: MediaRoot,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._root = root
        self.name, self.rows_per_shard, self.storage_options = name, rows_per_shard, storage_options
        # Packed, millions of rows are cheap to hold and to send to the worker process.
        self._runs: list[bytes] = []
        self._rows, digest, remaining = 0, blake2b(digest_size=8), iter(rows)
        while run := list(itertools.islice(remaining, rows_per_shard)):
            digest.update(b"".join(_name_line(row) for _, row in run))
            self._runs.append(zlib.compress(pickle.dumps(run), 1))
            self._rows += len(run)
        if not self._rows:
            raise ConfigError(f"{name} has no rows. It needs one for each clip or image.")
        self._digest = digest.hexdigest()
        self.cut_after(())

    def with_archives(self, archives: Archives, keeps_folders: bool) -> ManifestSource:
        """The same rows, whose files are looked for in these archives first, or only there."""
        source = copy.copy(self)
        source._root = MediaRoot(self._root.folders if keeps_folders else [], archives)
        return source

    def cut_after(self, ends: Sequence[int]) -> None:
        """Let the first shards end before these rows, and make shards of the usual size of the rest."""
        starts = range(ends[-1] if ends else 0, self._rows, self.rows_per_shard)
        self.ends = [*ends, *(min(start + self.rows_per_shard, self._rows) for start in starts)]

    def begins_as(self, fingerprint: str) -> bool:
        """Whether its first rows name the files that the manifest with this fingerprint did, in the same order."""
        count, digest = int(fingerprint.partition("/")[0]), fingerprint.partition(":")[2]
        if count >= self._rows:
            return (count, digest) == (self._rows, self._digest)
        names = blake2b(digest_size=8)
        for _, row in self._rows_in(range(count)):
            names.update(_name_line(row))
        return names.hexdigest() == digest

    def __len__(self) -> int:
        return len(self.ends)

    def label(self, shard: int) -> str:
        numbers = self._numbers(shard)
        return f"{self.name} (rows {numbers[0]}-{numbers[-1]})"  # A state finds its shards again by this text.

    def fingerprint(self) -> str:
        return f"{self._rows}/{self.rows_per_shard}:{self._digest}"

    def is_local(self, shard: int) -> bool:
        return True

    def size(self, shard: int, reading: ReadContext) -> int:
        return len(self._numbers(shard))

    def length_of(self, record: Record) -> int:
        return 1

    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        yield from itertools.islice(self.read(shard, start, reading), end - start)

    def count_samples(self, reading: ReadContext) -> int:
        return self._rows

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        numbers, files = self._numbers(shard), dict[str, LooseFiles]()
        for position, (folder, row) in enumerate(self._rows_in(numbers[offset:]), offset):
            if folder not in files:
                starts = (folder, os.path.dirname(self.name))
                files[folder] = LooseFiles(reading, self.storage_options, self._root, starts)
            members = {"json": as_json(row)}
            size = len(members["json"])
            column = next((column for column in CAPTION_FIELDS if row.get(column)), "")
            if isinstance(caption := row.get(column), str):
                members["txt"] = caption.encode(errors="surrogatepass")
                size += len(members["txt"]) if column in MEASURED_CAPTIONS else 0
            record = Record(f"{numbers[position]:06d}", position, members, size, None, files[folder])
            try:
                _attach(record, "", *self._resolve(folder, row["file"]))
                if row.get("file_rejected"):
                    _attach(record, REJECTED, *self._resolve(folder, row["file_rejected"]))
            except BadSample as problem:
                record.problem = problem.with_traceback(None)
            yield record

    def _numbers(self, shard: int) -> range:
        return range(self.ends[shard - 1] if shard else 0, self.ends[shard])

    def _rows_in(self, numbers: range) -> Iterator[tuple[str, dict[str, Any]]]:
        size = self.rows_per_shard
        for first in range(numbers.start // size * size, numbers.stop, size):
            run = pickle.loads(zlib.decompress(self._runs[first // size]))
            yield from run[max(0, numbers.start - first) : numbers.stop - first]

    def _resolve(self, folder: str, cell: Any) -> tuple[str, str | OutsidePath]:
        """The suffix and the location of a cell's file."""
        if not (name := file_name(cell)):
            raise BadSample("missing_file", "its row names no file")
        location = self._root.resolve(name, folder, os.path.dirname(self.name))
        return os.path.splitext(name)[1][1:].lower(), location


def _name_line(row: Mapping[str, Any]) -> bytes:
    return f"{os.path.basename(file_name(row['file']))}\n".encode(errors="surrogatepass")


def _attach(record: Record, prefix: str, suffix: str, location: str | OutsidePath) -> None:
    if isinstance(location, OutsidePath):
        record.members[f"{prefix}path"] = location
        raise location.error()
    if is_local := scheme_of(location) == "file" and not isinstance(location, MemberPath):
        _check_file(location)
        if suffix not in IMAGE_SUFFIXES and suffix not in VIDEO_SUFFIXES:
            suffix = _image_suffix(location) or suffix
    if is_local and suffix in VIDEO_SUFFIXES:
        record.members[f"{prefix}path"] = LocalPath(os.fsencode(location))
    elif not isinstance(record.members.get(suffix), bytes):
        record.members[prefix + suffix] = location


def _image_suffix(path: str) -> str | None:
    """For an image under an unusual name, such as a camera's `.mpo`."""
    with suppress(OSError), open(path, "rb") as file:  # Reading it reports the error.
        if (suffix := suffix_by_content(file.read(SIGNATURE_BYTES))) in IMAGE_SUFFIXES:
            return suffix
    return None


def _check_file(path: str) -> None:
    try:
        is_file = stat.S_ISREG(os.stat(path).st_mode)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) not in _NO_SUCH_NAME:
            raise StoreError(f"Cannot open {path}: {error}. Check its permissions and its mount.") from None
        is_file = False
    if not is_file:
        raise BadSample("missing_file", f"there is no file {path[:500]!r}")
