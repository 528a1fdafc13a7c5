"""Clips and images read in place. A run of a manifest's rows acts as a shard."""

from __future__ import annotations

import errno
import itertools
import json
import os
import pickle
import stat
import zlib
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import orjson

from flamingo_data.errors import BadSample, ConfigError, ShardError, StoreError
from flamingo_data.sources.manifest_rows import CAPTION_COLUMNS
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.stores.locations import beside, label_of, scheme_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ReadContext

VIDEO_SUFFIXES = ("mp4", "mov", "mkv", "webm", "avi", "m4v")
#: What the members of a preference pair's rejected half start with, as in `rejected.mp4`.
REJECTED = "rejected."

_NO_SUCH_NAME = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, None)


class LocalPath(bytes):
    """The `path` member of a row whose clip stays on disk. A tar's members are never of this type."""

    def path(self) -> Path:
        return Path(os.fsdecode(self))


class _Files(NamedTuple):
    """Images, and clips in a store, are fetched whole once a task wants them."""

    reading: ReadContext
    storage_options: Mapping[str, Any] | None

    def fetch(self, location: str) -> bytes:
        limits = self.reading.limits
        try:
            with closing(open_bytes(location, self.reading, self.storage_options)) as source:
                data = source.read(0, limits.member_bytes + 1)
                if source.failure:
                    raise source.failure
        except ShardError as error:
            raise BadSample("missing_file", f"{label_of(location)}: {error.detail}") from None
        if len(data) > limits.member_bytes:
            raise BadSample("member_too_large", limits.exceeded("member_bytes", f"{label_of(location)} is large"))
        return data


class ManifestSource(Source):
    """A record's key is its row's number. Its members are `json` (the row), `txt` (a lone caption) and its file."""

    def __init__(
        self,
        name: str,
        rows: Iterable[tuple[str, dict[str, Any]]],
        rows_per_shard: int,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.rows_per_shard, self.storage_options = name, rows_per_shard, storage_options
        # Packed, millions of rows are cheap to hold and to send to the worker process.
        self._runs: list[bytes] = []
        self._rows, digest, remaining = 0, blake2b(digest_size=8), iter(rows)
        while run := list(itertools.islice(remaining, rows_per_shard)):
            names = "".join(f"{os.path.basename(_file_name(row['file']))}\n" for _, row in run)
            digest.update(names.encode(errors="surrogatepass"))
            self._runs.append(zlib.compress(pickle.dumps(run), 1))
            self._rows += len(run)
        if not self._rows:
            raise ConfigError(f"{name} has no rows. It needs one for each clip or image.")
        self._digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._runs)

    def label(self, shard: int) -> str:
        first = shard * self.rows_per_shard
        return f"{self.name} (rows {first}-{min(first + self.rows_per_shard, self._rows) - 1})"

    def fingerprint(self) -> str:
        return f"{self._rows}/{self.rows_per_shard}:{self._digest}"

    def is_local(self, shard: int) -> bool:
        return True

    def size(self, shard: int, reading: ReadContext) -> int:
        return min(self.rows_per_shard, self._rows - shard * self.rows_per_shard)

    def scan(self, shard: int, start: int, end: int, reading: ReadContext) -> Generator[Record, None, None]:
        yield from itertools.islice(self.read(shard, start, reading), end - start)

    def count_samples(self, reading: ReadContext) -> int:
        return self._rows

    def read(self, shard: int, offset: int, reading: ReadContext) -> Generator[Record, None, None]:
        run, files = pickle.loads(zlib.decompress(self._runs[shard])), _Files(reading, self.storage_options)
        for position, (folder, row) in enumerate(run[offset:], offset):
            members = {"json": _as_json(row)}
            caption = next((row[column] for column in CAPTION_COLUMNS if row.get(column)), None)
            if isinstance(caption, str):
                members["txt"] = caption.encode(errors="surrogatepass")
            key = f"{shard * self.rows_per_shard + position:06d}"
            record = Record(key, position, members, sum(map(len, members.values())), None, files)
            try:
                _attach(record, "", folder, row["file"])
                if row.get("file_rejected"):
                    _attach(record, REJECTED, folder, row["file_rejected"])
            except BadSample as problem:
                record.problem = problem.with_traceback(None)
            yield record


def _attach(record: Record, prefix: str, folder: str, cell: Any) -> None:
    name = _file_name(cell)
    if not name:
        raise BadSample("missing_file", "its row names no file")
    suffix = os.path.splitext(name)[1][1:].lower()
    location, is_local = _locate(folder, name), scheme_of(folder) == "file"
    if is_local:
        _check_file(location)
    if is_local and suffix in VIDEO_SUFFIXES:
        record.members[f"{prefix}path"] = LocalPath(os.fsencode(location))
    elif not isinstance(record.members.get(suffix), bytes):
        record.members[prefix + suffix] = location


def _file_name(cell: Any) -> str:
    return cell.strip().replace("\\", "/") if isinstance(cell, str) else ""


def _locate(folder: str, name: str) -> str:
    """A row's text is only ever a file's name: it cannot choose a host, or a command as `pipe:` does."""
    scheme = scheme_of(folder)
    if scheme == "file":
        return os.path.join(folder, name)
    if scheme in ("http", "https"):
        address, mark, query = folder.partition("?")
        return beside(f"{address.rstrip('/')}/{mark}{query}", quote(name.lstrip("/"), errors="surrogatepass"))
    return f"{folder.rstrip('/')}/{name.lstrip('/')}"


def _check_file(path: str) -> None:
    try:
        is_file = stat.S_ISREG(os.stat(path).st_mode)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) not in _NO_SUCH_NAME:
            raise StoreError(f"Cannot open {path}: {error}. Check its permissions and its mount.") from None
        is_file = False
    if not is_file:
        raise BadSample("missing_file", f"there is no file {path[:500]!r}")


def _as_json(row: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(row, default=str)
    except TypeError:  # Half a surrogate pair, or a huge integer.
        return json.dumps(row, default=str, skipkeys=True).encode()
