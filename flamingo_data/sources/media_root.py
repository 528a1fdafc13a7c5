"""The one resolver of the paths in rows. It keeps a downloaded table from naming the user's other files."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import quote

from flamingo_data.errors import BadSample
from flamingo_data.sources.archives.members import Archives, MemberPath
from flamingo_data.stores.locations import beside, label_of, scheme_of

_LONGEST_PATH = 1024
_URL = re.compile(r"([^/]*//[^/?]*)([^?]*)(.*)", re.DOTALL)


class OutsidePath(NamedTuple):
    """Stands in a record for a file that must not be opened."""

    location: str
    is_absolute: bool

    def error(self) -> BadSample:
        detail = f"{label_of(self.location)[:500]!r} lies outside media_root; add its folder if you trust the row"
        return BadSample("outside_media_root", detail)


class MediaRoot:
    """The folders, here or in a store, in which a row's files may lie, and the archives, which come first.

    Paths are judged as they are written, so the links inside a folder are followed, as the hub's cache needs. The
    location that was judged is the one to open: the system would take `link/..` to the parent of the link's target.
    """

    def __init__(self, folders: Sequence[str], archives: Archives | None = None) -> None:
        self.folders, self.archives = list(dict.fromkeys(map(_normalised, folders))), archives
        self._prefixes = tuple(map(_as_prefix, self.folders))

    def resolve(self, name: str, *starts: str) -> str | OutsidePath:
        """Where `name` leads from the first of `starts` from which it stays inside. By default, the first folder."""
        if self.archives and (not self.folders or self.archives.has(name)):
            return MemberPath(name)
        first = None
        for start in starts or self.folders[:1]:
            if self.holds(location := _as_spelled_on_disk(_normalised(locate(start, name)))):
                return location
            first = first or location
        assert first
        return OutsidePath(first, name.startswith("/"))

    def holds(self, location: str) -> bool:
        if _as_prefix(location).startswith(self._prefixes):
            return True
        return scheme_of(location) == "file" and _is_reached_by_link(os.path.dirname(location), self._prefixes)


def file_name(cell: Any) -> str:
    """The path that a cell holds, with forward slashes. Empty if the cell is no text."""
    return cell.strip().removeprefix("file://").replace("\\", "/") if isinstance(cell, str) else ""


def spellings(path: str) -> list[str]:
    """The names that a local file may have, since macOS takes accented letters apart and tables usually do not."""
    if path.isascii():
        return [path]
    return list(dict.fromkeys([path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]))


def _as_spelled_on_disk(location: str) -> str:
    if location.isascii() or scheme_of(location) != "file" or os.path.exists(location):
        return location
    if len(location) > _LONGEST_PATH:
        return location
    folder, name = os.path.split(location)
    folder = _as_spelled_on_disk(folder)
    return next(filter(os.path.exists, (os.path.join(folder, each) for each in spellings(name))), location)


def locate(folder: str, name: str) -> str:
    """A row's text is only ever a file's name: it cannot choose a host, or a command as `pipe:` does."""
    scheme = scheme_of(folder)
    if scheme == "file":
        return os.path.join(folder, name)
    if scheme in ("http", "https"):
        address, mark, query = folder.partition("?")
        return beside(f"{address.rstrip('/')}/{mark}{query}", quote(name.lstrip("/"), errors="surrogatepass"))
    return f"{folder.rstrip('/')}/{name.lstrip('/')}"


def common_folder(folders: Sequence[str]) -> str:
    """The innermost folder that holds them all, without credentials."""
    levels = zip(*(label_of(each).rstrip("/").split("/") for each in set(folders)))
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)) or "/"


def _normalised(location: str) -> str:
    """Without `.`, `..` and doubled slashes."""
    if (scheme := scheme_of(location)) == "file":
        return "/" + os.path.abspath(location).lstrip("/")
    url = _URL.fullmatch(location)
    assert url
    server, path, query = url.groups() if scheme in ("http", "https") else (url[1], url[2] + url[3], "")
    # In a store, a doubled slash is part of the name.
    return server + (posixpath.normpath(path) if {".", ".."} & {*path.split("/")} else path) + query


def _as_prefix(location: str) -> str:
    return (location.partition("?")[0] if location.startswith("http") else location).rstrip("/") + "/"


@lru_cache(1024)
def _is_reached_by_link(folder: str, prefixes: tuple[str, ...]) -> bool:
    """On a cluster one folder often has two names, such as /home/me/data and /scratch/me/data."""
    try:
        real = tuple(_as_prefix(os.path.realpath(each)) for each in prefixes if scheme_of(each) == "file")
        while not _as_prefix(os.path.realpath(folder)).startswith(real):
            if folder == (folder := os.path.dirname(folder)):
                return False
    except (OSError, ValueError):
        return False
    return True
