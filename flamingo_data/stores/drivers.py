"""Makes fsspec file systems that leave retrying to us.

Left alone, s3fs and gcsfs retry for up to half a minute inside each of our attempts, unseen by the statistics.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from contextlib import closing
from functools import cache
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import ConfigError
from flamingo_data.stores.locations import label_of, scheme_of

_DRIVERS = {
    "s3": ("s3fs", "s3"),
    "s3a": ("s3fs", "s3"),
    "gs": ("gcsfs", "gcs"),
    "gcs": ("gcsfs", "gcs"),
    "hf": ("huggingface_hub", "hf"),
}


def import_driver(location: str) -> Any:
    """Return fsspec, having checked that it can read this kind of location."""
    scheme = scheme_of(location)
    module, extra = _DRIVERS.get(scheme, ("fsspec", "all"))
    checks.import_extra(module, extra, f"Reading {scheme}:// shards")
    fsspec = checks.import_extra("fsspec", extra, f"Reading {scheme}:// shards")
    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        raise ConfigError(f"Cannot open {label_of(location)}: {error}. Check the scheme.") from None
    return fsspec


def open_file_system(location: str, options: Mapping[str, Any]) -> Any:
    import fsspec

    # fsspec takes `::` for a chain of file systems, which a name from a listing must not choose.
    url, scheme = location.partition("::")[0], scheme_of(location)
    module = _DRIVERS[scheme][0] if scheme in _DRIVERS else None
    if module not in ("s3fs", "gcsfs"):
        return fsspec.core.url_to_fs(url, **options)[0]
    driver = _trying_once(fsspec.get_filesystem_class(scheme))
    options = {**driver._get_kwargs_from_urls(url), **fsspec.config.apply_config(driver, dict(options))}
    if module == "s3fs" and "AWS_MAX_ATTEMPTS" not in os.environ:  # botocore has a loop of its own, under s3fs's.
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, **(options.get("config_kwargs") or {})}
    return driver(**options)


def fetch_range(files: Any, path: str, start: int, end: int) -> tuple[bytes, dict[str, Any]]:
    """The bytes, and what the same answer says of their version, under the names that `files.info` uses."""
    from fsspec.asyn import sync

    span = f"bytes={start}-{end - 1}"
    if "s3" in files.protocol:
        bucket, key, version = files.split_path(path)
        answer = files.call_s3(
            "get_object", Bucket=bucket, Key=key, Range=span, **({"VersionId": version} if version else {})
        )
        with closing(answer["Body"]) as body:
            return sync(files.loop, body.read), {"ETag": answer.get("ETag")}
    if "gcs" in files.protocol:
        headers, data = files.call("GET", files.url(path), headers={"Range": span})
        return data, {"generation": headers.get("x-goog-generation")}
    return files.cat_file(path, start=start, end=end), {}


@cache
def _trying_once(driver: type) -> Any:
    """A subclass, because fsspec shares a class's instances with the rest of the program, which needs its retries."""
    changes: dict[str, Any] = {"retries": 1}
    if request := getattr(driver, "_request", None):  # gcsfs fixes the number in a decorator.
        changes["_request"] = inspect.unwrap(request)
    return type(driver.__name__, (driver,), changes)
