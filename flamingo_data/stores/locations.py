"""Parses a shard's location: its scheme, its file name, and a form that is safe to log."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote

from flamingo_data.errors import ConfigError

PIPE = "pipe:"
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst")

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_TAR_NAME = re.compile(r"[/\s'\"=:]([^/\s'\"=:]+\.(?:tgz|tar(?:\.\w{1,4})?))(?![\w.])")
_OTHER_NAME = re.compile(r"[/\s'\"=:]([^/\s'\"=:]+\.(?:tzst|parquet|jsonl(?:\.gz|\.zst|\.bz2|\.xz)?))(?![\w.])")
_TABLE_NAME = re.compile(r"[/\s'\"=:]([^/\s'\"=:]+\.(?:arrow|feather|[ct]sv(?:\.gz|\.zst|\.bz2|\.xz)?))(?![\w.])")
# These pass a table on. Any other program that is given one may make a tar of it.
_COPIERS = re.compile(
    r"\s*(?:\w+=\S*\s+)*(?:\S*/)?(?:(?:z|bz|xz|zstd)?cat|gzip|gunzip|pigz|bzip2|xz|zstd|unzip|head|tail|grep|iconv"
    r"|curl|wget|aws|s3cmd|s5cmd|gsutil|gcloud|azcopy|rclone|mc|ais|hdfs|hadoop)\s"
)
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
# Secret keys hold slashes, and people paste them unescaped.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:\[]*:(?!\d+/)(?:[^?\s]*|\S*?)|[^/?\s]*)@(?![^/?\s]*@)")
_QUERY = re.compile(r"\?[^\s'\"]+")
_WILDCARD = re.compile(r"[*?\[]")
_JOIN = re.compile(r"::(?![0-9a-fA-F:]*\])")  # Not inside an IPv6 address.
_CACHING_LAYERS = ("simplecache", "filecache", "blockcache", "cached")
_OTHER_LAYERS = ("zip", "tar", "libarchive", "dir", "dask", "reference")


def split_joined(text: str) -> list[str]:
    """Split a text into the patterns that `::` joins. A chained fsspec URL uses the same mark, and is refused."""
    parts = list(filter(None, map(str.strip, _JOIN.split(text))))
    for part in parts[:-1]:
        layer = part.partition("://")[0]
        if layer in _CACHING_LAYERS + _OTHER_LAYERS and not os.path.exists(part):
            fix = ", and set cache: {dir: FOLDER, max_bytes: 200GB}" if layer in _CACHING_LAYERS else ""
            raise ConfigError(
                f"{label_of(part)}:: starts a chained fsspec URL, but in a shard pattern '::' joins patterns. "
                f"Name the shards themselves{fix}."
            )
    return parts


def has_wildcard(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


def scheme_of(location: str) -> str:
    """`pipe`, a URL's scheme, or `file`."""
    if location.startswith(PIPE):
        return "pipe"
    match = _SCHEME.match(location)
    return match[1].lower() if match else "file"


def name_of(location: str) -> str:
    """The file name alone, so that data may move between folders and stores without breaking resume."""
    if location.startswith(PIPE):
        match = _TAR_NAME.search(location) or _OTHER_NAME.search(location)
        if not match and (table := _TABLE_NAME.search(location)):
            commands = _QUOTED.sub("_", location[len(PIPE) :]).replace("||", "|").split("|")
            match = table if all(_COPIERS.match(f"{each} ") or each.strip() == "true" for each in commands) else None
        return match[1] if match else location
    if location.startswith(("http://", "https://")):
        return unquote(location.partition("?")[0].rpartition("/")[2])
    return location.rpartition("/")[2]


def beside(location: str, name: str) -> str:
    """The location of a file in the same folder."""
    if scheme_of(location) in ("http", "https"):
        path, mark, query = location.partition("?")
        return f"{path.rpartition('/')[0]}/{name}{mark}{query}"
    return f"{location.rpartition('/')[0]}/{name}"


def root_of(location: str) -> str:
    """The server, bucket or mount, without credentials."""
    return PIPE if location.startswith(PIPE) else "/".join(label_of(location).split("/")[:3])


def redact(text: str) -> str:
    """Remove passwords and signed queries from the URLs in `text`."""
    return _QUERY.sub("", _USER_INFO.sub("", text))


def label_of(location: str) -> str:
    """The location as messages and statistics show it."""
    scheme = scheme_of(location)
    if scheme == "pipe":
        # Any word of a command may be a token, so only the shard's name is shown.
        name = name_of(location)
        return f"{PIPE}... {name}" if name != location else f"{PIPE}..."
    return location if scheme == "file" else _USER_INFO.sub("", location).partition("?")[0]
