"""The names by which a row may ask for a member."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flamingo_data.common.media_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from flamingo_data.sources.archives.listing import decoded_name

_IMAGE_ENDINGS = tuple(f".{suffix}".encode() for suffix in IMAGE_SUFFIXES)
_MEDIA_ENDINGS = (*_IMAGE_ENDINGS, *(f".{suffix}".encode() for suffix in VIDEO_SUFFIXES))
_LEADING_SLASHES = re.compile(rb"\0(?:\.?/)+")
_IDLE_SLASHES = re.compile(rb"/(?:\.?/)+")
_MOST_TOP_FOLDERS = 16


def key_of(path: str) -> bytes:
    """A row's path, spelt as `tidy` spells a member's name."""
    return unicodedata.normalize("NFC", posixpath.normpath(path).lstrip("/")).encode(errors="surrogatepass")


def tidy(names: Sequence[bytes]) -> list[bytes]:
    """In composed UTF-8, with single forward slashes, and without `./` or a leading slash."""
    composed = (name if name.isascii() else unicodedata.normalize("NFC", decoded_name(name)).encode() for name in names)
    joined = b"\0".join([b"", *composed]).replace(b"\\", b"/")
    if joined.count(b"\0") > len(names):
        return tidy([name.partition(b"\0")[0] for name in names])
    return _IDLE_SLASHES.sub(b"/", _LEADING_SLASHES.sub(b"\0", joined)).split(b"\0")[1:]


def images_by_folder(names: Sequence[bytes]) -> dict[bytes, bytes]:
    """For each `folder/`, the images directly in it, joined by slashes."""
    found: dict[bytes, list[bytes]] = defaultdict(list)
    for path in names:
        folder, slash, name = path.rpartition(b"/")
        if slash and name.lower().endswith(_IMAGE_ENDINGS) and not name.startswith(b"."):
            found[folder].append(name)
    return {folder + b"/": b"/".join(images) for folder, images in found.items()}


class Aliases(NamedTuple):
    #: One for each member. It is empty if that has none of this kind.
    keys: list[bytes]
    #: Whether they count only for a path that is no other member's name.
    are_fallbacks: bool = False


class TopFolders:
    """Finds the folders that an archive has put before its media. A README or a Mac's hidden files have no say."""

    def __init__(self) -> None:
        self._common, self._has_media_at_top = b"", False
        #: The name of an image or a video, if it has any.
        self.example = b""

    def note(self, names: Sequence[bytes]) -> None:
        media = [name for name in names if name.lower().endswith(_MEDIA_ENDINGS) and b"/._" not in b"/" + name]
        if media:
            so_far = self._common if self.example else media[0]
            self._common = os.path.commonprefix([so_far, min(media), max(media)]) or b""  # noqa: RUF071
            self._has_media_at_top = self._has_media_at_top or not all(b"/" in name for name in media)
            self.example = self.example or media[0]

    def aliases(self, names: list[bytes]) -> Iterator[Aliases]:
        """The names themselves, and without each folder that all the media share, or else without their own first."""
        yield Aliases(names)
        folders = self._common.split(b"/")[:-1][:_MOST_TOP_FOLDERS]
        for count in range(1, len(folders) + 1):
            top = b"/".join([*folders[:count], b""])
            yield Aliases([name[len(top) :] if name.startswith(top) else b"" for name in names])
        if not (folders or self._has_media_at_top):
            yield Aliases([name.partition(b"/")[2] for name in names], are_fallbacks=True)
