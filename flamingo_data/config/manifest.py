"""Moved to `ManifestSourceConfig`."""

from typing import Any

from flamingo_data import checks
from flamingo_data.config.sources import ManifestSourceConfig


def manifest_source(limits: Any, storage_options: Any, **keys: Any) -> Any:
    return checks.validate(ManifestSourceConfig, keys).open(limits, storage_options)
