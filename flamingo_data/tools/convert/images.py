"""Finds the files that records name, and keeps those names from reaching outside their folder."""

from __future__ import annotations

import os
import re
import stat
import unicodedata
from collections.abc import Iterator

from flamingo_data.errors import ConfigError, Skip
from flamingo_data.limits import Limits
from flamingo_data.media.formats import IMAGE_SUFFIXES

IMAGE_EXTENSIONS = tuple(f".{suffix}" for suffix in IMAGE_SUFFIXES)
_MOST_BYTES = Limits().member_bytes

# Other loaders pick members by a few suffixes but decode by content, so rarer formats travel unchanged as `png`.
_SIGNATURES = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<webp>RIFF....WEBP)|(?P<png>\x89PNG|GIF8|BM....\0\0|II\*\0|MM\0\*|....ftypavi)",
    re.DOTALL,
)


class ImageFolder:
    """Each method takes the names that one file may have, and uses the first that exists. Faults are `Skip`s."""

    def __init__(self, path: str | os.PathLike[str], allow_outside: bool = False) -> None:
        self.path, self.allow_outside = os.path.realpath(os.path.expanduser(path)), allow_outside
        if not os.path.isdir(self.path):
            raise ConfigError(f"The image folder {os.fspath(path)} does not exist or is not a folder. Check the path.")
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

    def read_image(self, *names: str) -> tuple[str, bytes]:
        """The member suffix that the content calls for, and the bytes as they are."""
        data = self.read(*names)
        if not (signature := _SIGNATURES.match(data)):
            raise Skip("not_an_image", f"{names[0]} is not JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF")
        return str(signature.lastgroup), data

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
            for spelling in _spellings(name):
                try:
                    path = self._real_path(spelling)
                    if not (self.allow_outside or self._holds(path)):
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
        return os.path.join(real_path, "").startswith(os.path.join(self.path, ""))


def _spellings(name: str) -> list[str]:
    """Windows writes backslashes, and macOS takes accented letters apart."""
    slashed = name.replace("\\", "/")
    return list(
        dict.fromkeys([name, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)])
    )
