"""Reads a YAML or JSON config, however an editor saved it."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping
from typing import Any, Union

import yaml

from flamingo_data.common.files import read_text_file
from flamingo_data.common.limits import MB
from flamingo_data.errors import ConfigError

Config = Union[str, os.PathLike[str], Mapping[str, Any]]

_MOST_BYTES = 32 * MB
_MOST_VALUES = 3_000_000
_MERGE = "tag:yaml.org,2002:merge"


class _Reader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 010 as 8, 16:9 as 969, 2024_01 as 202401, 2024-01-31 as a date and 1e6 as text. Here all but the
# last stay text, which a key that needs a number converts.
_NUMBERS = {
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*|0x[0-9a-fA-F_]+|0b[01_]+)$",
    "float": r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(?i:inf|nan))$",
}
_Reader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((*_NUMBERS, "timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in _NUMBERS.items():
    _Reader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(_pattern), "-+.0123456789")


def parse_value(text: str) -> Any:
    """One value, as a config would hold it. Raises what PyYAML does."""
    return yaml.load(text, _Reader)


def read_config(config: Config) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if not isinstance(config, (str, os.PathLike)):
        raise ConfigError(f"A config must be a file's path or a mapping, not {config!r}.")
    # Pasting from a web page leaves no-break spaces in the indentation, where YAML would take them for text.
    text = read_text_file(os.path.expanduser(config), _MOST_BYTES)
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:-])\xa0", lambda match: " " * len(match[0]), text)
    if text.lstrip().startswith("{"):  # JSON may be indented with tabs, and YAML may not.
        text = text.replace("\t", " ")
    try:
        documents = [document for document in yaml.load_all(text, _Reader) if document is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{config} is not valid YAML: {_explain(error, text)}") from None
    if len(documents) == 1 and isinstance(documents[0], list):
        raise ConfigError(f"{config} holds a list, not a config. If it lists shards, write 'sources: {config}' in one.")
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise ConfigError(f"{config} must hold one mapping of keys to values, such as 'batch_size: 32'.")
    _check_size(documents[0], config)
    return documents[0]


def _explain(error: Exception, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return str(error).partition("\n")[0]
    line = "".join(text.splitlines()[error.problem_mark.line :][:1])
    hints = {
        "\t": "Indent with spaces, not tabs.",
        "\\": "Write paths with /, or in single quotes.",
        "..": "Put a shard pattern with braces in quotes.",
    }
    hint = next((hint for mark, hint in hints.items() if mark in line), "")
    return f"line {error.problem_mark.line + 1}: {error.problem}. {hint}".strip()


def _check_size(document: Any, name: object) -> None:
    """Aliases let a small file stand for an endless or enormous value."""
    pending, budget = [document], _MOST_VALUES
    while pending:
        value = pending.pop()
        if isinstance(value, (dict, list)):
            budget -= len(value)
            pending += value.values() if isinstance(value, dict) else value
        if budget < 0:
            raise ConfigError(f"{name} expands to over {_MOST_VALUES:,} values. Remove the aliases that repeat.")
