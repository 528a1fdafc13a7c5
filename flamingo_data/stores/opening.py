"""Opens a location of any kind."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.stores.cache import cache_of, cached
from flamingo_data.stores.health_checks import HealthChecks
from flamingo_data.stores.http import HttpStream
from flamingo_data.stores.local import LocalFile
from flamingo_data.stores.locations import label_of, scheme_of
from flamingo_data.stores.object_stores import open_store
from flamingo_data.stores.pipes import PipeStream
from flamingo_data.stores.streams import ByteSource, ObjectFacts, ReadContext, RetryingStream


def open_bytes(
    location: str,
    reading: ReadContext,
    storage_options: Mapping[str, Any] | None = None,
    facts: ObjectFacts | None = None,
    health_checks: HealthChecks | None = None,
) -> ByteSource:
    """Open a location for reading.

    Without `facts`, a remote stream reads ahead. With `facts`, which the caller keeps for the object, each read fetches
    only its own bytes and is checked against the version in them.
    """
    scheme = scheme_of(location)
    if scheme == "file":
        return LocalFile(location, reading).pin(facts or ObjectFacts())
    if scheme == "pipe":
        return PipeStream(location, reading, health_checks or HealthChecks([location]))
    stream: RetryingStream
    if scheme in ("http", "https"):
        stream = HttpStream(location, reading, facts)
    else:
        stream = open_store(location, reading.limits, storage_options).open(reading, facts)
    return cached(stream, cache) if (cache := cache_of(storage_options)) else stream


def read_small_file(
    location: str, reading: ReadContext, storage_options: Mapping[str, Any] | None = None
) -> bytes | None:
    """Read a whole file, or return None if there is none. It must be smaller than `limits.text_bytes`."""
    try:
        with closing(open_bytes(location, reading, storage_options)) as source:
            data = source.read(0, reading.limits.text_bytes)
            if source.failure:
                return None
    except ShardError:
        return None
    if len(data) >= reading.limits.text_bytes:
        raise ConfigError(reading.limits.exceeded("text_bytes", f"{label_of(location)} is large") + ".")
    return data
