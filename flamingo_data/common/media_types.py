"""The kinds of image, video and audio, and how a file's name or first bytes tell its kind."""

from __future__ import annotations

import re

IMAGE, VIDEO, AUDIO = "image", "video", "audio"
#: A sample with several of these members gives the first. What a member holds is told by its bytes.
IMAGE_SUFFIXES = ("jpg", "png", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif", "jfif")
VIDEO_SUFFIXES = ("mp4", "mov", "mkv", "webm", "avi", "m4v")
#: Pillow knows dozens more, and some of them run other programs.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
#: How many of a file's first bytes `suffix_by_content` needs.
SIGNATURE_BYTES = 24

# Also those that no task reads, so that a record which has one is not taken for text alone.
_KINDS = {
    **dict.fromkeys((*IMAGE_SUFFIXES, "mpo", "heic", "heif", "jxl", "jp2", "ppm", "dcm"), IMAGE),
    **dict.fromkeys((*VIDEO_SUFFIXES, "mpg", "mpeg", "flv", "wmv", "3gp", "ogv"), VIDEO),
    **dict.fromkeys(("wav", "mp3", "flac", "ogg", "opus", "m4a", "aac"), AUDIO),
}
_SIGNATURES = {
    "jpg": rb"\xff\xd8",
    "png": rb"\x89PNG",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8",
    "bmp": rb"BM....\0\0\0\0",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "avif": rb"....ftypavi[fs]",
    "m4a": rb"....ftypM4A ",
    "mp4": rb"....(?:ftyp|moov|mdat)",
    "webm": rb"\x1aE\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "wav": rb"RIFF....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3[\2-\4]\0",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), it) for name, it in _SIGNATURES.items()), re.DOTALL)


def suffix_by_content(data: bytes) -> str | None:
    """The usual suffix of a file that begins with these bytes, if it is an image, a video or audio."""
    return match.lastgroup if (match := _SIGNATURE.match(data)) else None


def is_animation(data: bytes) -> bool:
    """Whether the header of a WebP, PNG or AVIF file says that it moves."""
    suffix = suffix_by_content(data)
    if suffix == "webp":
        return data[12:16] == b"VP8X" and any(flags & 2 for flags in data[20:21])
    if suffix == "png":
        return data.find(b"\0\0\0\x08acTL", 0, data.find(b"IDAT")) > 0
    return suffix == "avif" and data[8:12] == b"avis"


def kind_of_suffix(suffix: str | None) -> str | None:
    """`IMAGE`, `VIDEO`, `AUDIO` or None, for `jpg` as for `left.JPG`."""
    return _KINDS.get((suffix or "").rpartition(".")[2].lower())
