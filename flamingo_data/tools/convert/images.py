"""Finds the files that records name, and keeps those names from reaching outside their folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Union

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE_SUFFIXES, SIGNATURE_BYTES, suffix_by_content
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.media.decoding import image_format
from flamingo_data.sources.media_root import MediaRoot, file_name, spellings
from flamingo_data.sources.rows.cells import as_text, is_missing, structured
from flamingo_data.sources.rows.values import decode_payload, file_content, is_payload

IMAGE_EXTENSIONS = tuple(f".{suffix}" for suffix in IMAGE_SUFFIXES)
_MOST_BYTES = Limits().member_bytes

# Other loaders pick members by a few suffixes but decode by content, so rarer formats travel unchanged as `png`.
_SUFFIX_BY_FORMAT = {"JPEG": "jpg", "MPO": "jpg", "WEBP": "webp"}

#: The names that a file may have, or the bytes that a table holds in its place.
File = Union[tuple[str, ...], bytes]


def file_in(cell: Any) -> File:
    """A cell holds a path, an image, its base64, or `{bytes, path}`. Anything else gives a file without a name."""
    cell = structured(cell) if isinstance(cell, str) and cell.startswith(("{'", '{"')) else cell
    if isinstance(cell := file_content(cell), bytes):
        return cell
    if is_payload(cell):
        return decode_payload(cell)
    name = as_text(cell)
    return (name.strip(),) if name else ()


def files_in(cell: Any) -> list[File]:
    """The same for a cell that may hold none, one or a list."""
    items = structured(cell)
    if isinstance(items, list):
        return [file_in(item) for item in items]
    return [] if is_missing(cell) else [file_in(cell)]


class ImageFolder:
    """Each method takes the names that one file may have, and uses the first that exists. Faults are `Skip`s."""

    def __init__(self, path: str | os.PathLike[str], allow_outside: bool = False) -> None:
        self.path, self.allow_outside = os.path.realpath(os.path.expanduser(path)), allow_outside
        if not os.path.isdir(self.path):
            raise ConfigError(f"The image folder {os.fspath(path)} does not exist or is not a folder. Check the path.")
        self._root = MediaRoot([self.path])
        # In the hub's cache, every file of a snapshot is a link to one of its repository's blobs.
        repository, is_cached, _ = f"{self.path}/".rpartition("/snapshots/")
        self._link_targets = MediaRoot([self.path, f"{repository}/blobs"]) if is_cached else self._root
        self._last_folder = self._last_real_folder = self.path

    def read(self, *names: str) -> bytes:
        path, status = self.find(*names)
        if not status.st_size:
            raise Skip("empty_file", names[0])
        if status.st_size > _MOST_BYTES:
            raise Skip("file_too_large", f"{names[0]} is past the limit of {_MOST_BYTES:,} bytes")
        try:
            with open(path, "rb") as file:
                return file.read()
        except PermissionError:
            raise Skip("unreadable_file", f"{names[0]} lacks read permission") from None

    def read_image(self, file: File) -> tuple[str, bytes]:
        """The member suffix that the content calls for, and the bytes as they are."""
        data, name = (file, "the image's cell") if isinstance(file, bytes) else (self.read(*file), file[0])
        try:
            return _SUFFIX_BY_FORMAT.get(image_format(data), "png"), data
        except BadSample as fault:
            reason = "not_an_image" if fault.reason == "corrupt_image" else fault.reason
            raise Skip(
                reason, f"{name} is no readable JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF: {fault.detail}"
            ) from None

    def is_image(self, name: str) -> bool:
        """A usual ending says so, and a file that has one but is broken gets counted. Otherwise its first bytes do."""
        if name.lower().endswith(IMAGE_EXTENSIONS):
            return True
        with suppress(Skip, OSError):
            path, _ = self.find(name)
            with open(path, "rb") as file:
                return suffix_by_content(file.read(SIGNATURE_BYTES)) in IMAGE_SUFFIXES
        return False

    def stamp(self, *names: str) -> tuple[int, int] | None:
        """Changes when the file does; None if `read` would not find it."""
        try:
            _, status = self.find(*names)
        except Skip:
            return None
        return status.st_size, int(status.st_mtime)

    def has_folder(self, name: str) -> bool:
        path = os.path.realpath(os.path.join(self.path, name))
        return os.path.isdir(path) and (self.allow_outside or self._holds(path))

    def has_loose_images(self) -> bool:
        with os.scandir(self.path) as entries:
            return any(self.is_image(entry.name) for entry in entries)

    def walk(self) -> Iterator[tuple[str, list[str]]]:
        """Each folder's relative path with a closing slash, and its visible files, all in sorted order."""

        def refuse(error: OSError) -> None:
            raise ConfigError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.")

        seen = set()
        for folder, folders, files in os.walk(self.path, onerror=refuse, followlinks=True):
            real = os.path.realpath(folder)
            is_detour = real != folder and self._holds(real)  # It is also reached under its own name.
            if real in seen or is_detour:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
            yield os.path.join(folder, "")[len(os.path.join(self.path, "")) :], sorted(n for n in files if n[0] != ".")
            if not (self.allow_outside or self._holds(real)):
                folders.clear()  # Its own files are enough to tell the user that the link was not followed.

    def find(self, *names: str) -> tuple[str, os.stat_result]:
        for name in names:
            for spelling in dict.fromkeys([name, *spellings(file_name(name))]):
                try:
                    path = self._real_path(spelling)
                    if not (self.allow_outside or self._stays_inside(spelling, path)):
                        raise Skip("outside_image_dir", f"{name} leads outside the folder; --allow-outside reads it")
                    status = os.stat(path)
                except PermissionError:
                    raise Skip("unreadable_file", f"the folder of {name} lacks permission") from None
                except (OSError, ValueError):
                    continue
                if stat.S_ISREG(status.st_mode):
                    return path, status
        raise Skip("missing_image", f"there is no {names[0]}" if names else "no file is known to hold it")

    def _real_path(self, name: str) -> str:
        folder, base = os.path.split(os.path.join(self.path, name))
        if folder != self._last_folder:
            self._last_folder, self._last_real_folder = folder, os.path.realpath(folder)
        path = os.path.join(self._last_real_folder, base)
        return os.path.realpath(path) if base == ".." or os.path.islink(path) else path

    def _holds(self, real_path: str) -> bool:
        return self._root.holds(real_path)

    def _stays_inside(self, name: str, real_path: str) -> bool:
        """Shards get passed on, so unlike a loader this also asks where a link leads."""
        is_named_inside = isinstance(self._root.resolve(name), str)
        return self._link_targets.holds(real_path) if is_named_inside else self._holds(real_path)
