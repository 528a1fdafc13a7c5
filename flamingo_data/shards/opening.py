"""Opens a location of any kind."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from flamingo_data.errors import ShardError
from flamingo_data.shards.http import HttpStream
from flamingo_data.shards.hub import HubStream
from flamingo_data.shards.local import LocalFile
from flamingo_data.shards.locations import scheme_of
from flamingo_data.shards.object_stores import ObjectStream
from flamingo_data.shards.pipes import PipeStream
from flamingo_data.shards.streams import ByteSource, Reading


def open_bytes(location: str, reading: Reading, storage_options: Mapping[str, Any] | None = None) -> ByteSource:
    scheme = scheme_of(location)
    if scheme == "file":
        return LocalFile(location, reading)
    if scheme == "pipe":
        return PipeStream(location, reading)
    if scheme in ("http", "https"):
        return HttpStream(location, reading)
    if scheme == "hf":
        return HubStream(location, reading, storage_options)
    return ObjectStream(location, reading, storage_options)


def read_small_file(location: str, reading: Reading, storage_options: Mapping[str, Any] | None = None) -> bytes | None:
    """Up to `limits.text_bytes` of a file beside the shards, or None if there is no such file."""
    try:
        with closing(open_bytes(location, reading, storage_options)) as source:
            data = source.read(0, reading.limits.text_bytes)
            return None if source.failure else data
    except ShardError:
        return None
