"""The config that a command's arguments stand for: a file, or the one that `inspect` would write for some data."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, NamedTuple

from flamingo_data.common.files import encoding_of
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.processors import ProcessorConfig, TokenizerConfig
from flamingo_data.errors import ConfigError
from flamingo_data.sources.sizes import INFO_FILE
from flamingo_data.stores.locations import label_of, name_of, scheme_of
from flamingo_data.tools.inspect.config import OPENFLAMINGOS_TOKENS, DraftConfig
from flamingo_data.tools.inspect.inspection import inspect_path


class ModelNames(NamedTuple):
    """What `--processor` and `--tokenizer` name."""

    processor: str | None = None
    tokenizer: str | None = None

    def applied(self, config: LoaderConfig) -> LoaderConfig:
        """The config's own options for a processor, or its tokens for a tokenizer, stay."""
        if self.processor:
            options = dict(config.processor) if isinstance(config.processor, ProcessorConfig) else {}
            return config.changed(processor={**options, "name": self.processor}, tokenizer=None, image_processor=None)
        if self.tokenizer:
            tokens = dict(config.tokenizer) if isinstance(config.tokenizer, TokenizerConfig) else OPENFLAMINGOS_TOKENS
            return config.changed(tokenizer={**tokens, "name": self.tokenizer})
        return config


def names_a_config(path: str) -> bool:
    """By its ending. A `.json` file that holds a list is data."""
    if scheme_of(path) != "file" or "::" in path or name_of(path) == INFO_FILE:
        return False
    if path.lower().endswith(".json"):
        with suppress(OSError), open(os.path.expanduser(path), "rb") as file:
            head = file.read(256)
            return not head.decode(encoding_of(head), errors="ignore").lstrip("\ufeff \t\r\n").startswith("[")
    return path.lower().endswith((".yaml", ".yml", ".json"))


def inspected_keys(path: str, model: ModelNames) -> dict[str, Any]:
    config = DraftConfig(inspect_path(path), *model)
    if not config.used:
        raise ConfigError(f"Found no data set that can be used. 'flamingo-data inspect {label_of(path)}' says why.")
    return config.keys()
