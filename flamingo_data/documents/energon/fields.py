"""Takes a sample's fields from its members: by a `field_map`, or by a `sample_loader` if the user allows it."""

from __future__ import annotations

import io
import re
import reprlib
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.text.parsing import parse_json, parse_text

_ACCESS = re.compile(r"([^\[\]]+)((?:\[[^\[\]]+\])*)")
_TEXT = ("txt", "text", "transcript")
_JSON = ("json", "jsn", "cls", "cls2", "index", "inx", "id")  # The last five hold a whole number.
_PICKLED = ("pkl", "pickle", "pyd", "pth")
_UNREAD = ("mp", "msg", "cbor", "ten", "tb", "npz")


@dataclass
class Unread:
    """An image, or a member of an unknown kind. It is read only if its bytes are needed."""

    suffix: str


class ParsedMembers(Mapping[str, Any]):
    """A sample's members, parsed by their extensions on first use."""

    def __init__(self, key: str, stored: Mapping[str, bytes], limits: Limits) -> None:
        self.key, self.limits, self.stored = key, limits, stored
        self._parsed: dict[str, Any] = {}

    def __getitem__(self, suffix: str) -> Any:
        suffix = suffix.lower()
        if suffix not in self._parsed:
            self._parsed[suffix] = self._parse(suffix)
        return self._parsed[suffix]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def _parse(self, suffix: str) -> Any:
        if suffix not in self.stored:
            raise KeyError(suffix)
        extension = suffix.rpartition(".")[2]
        if extension in _TEXT + _JSON:
            return (parse_text if extension in _TEXT else parse_json)(self.stored[suffix], self.limits)
        if extension == "npy":
            data = self.stored[suffix]
            try:
                return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            except Exception as error:  # A damaged header gives many types, MemoryError among them.
                raise BadSample("malformed_field", f"an .npy member cannot be read: {error}") from None
        return Unread(suffix)


class FieldMap:
    def __init__(self, field_map: Mapping[str, Any], where: str, optional: Mapping[str, Any]) -> None:
        """A sample may lack the `optional` fields, which are no part of the fingerprint."""
        self._written, self._required = {**field_map, **optional}, list(field_map)
        self._paths = {name: _paths(text, f"field_map.{name} in {where}") for name, text in self._written.items()}

    def fingerprint(self) -> str:
        return ascii(sorted((name, self._paths[name]) for name in self._required))

    def __call__(self, members: ParsedMembers) -> dict[str, Any]:
        return {name: self._resolve(name, members) for name in self._paths}

    def _resolve(self, name: str, members: ParsedMembers) -> Any:
        for path in self._paths[name]:
            value: Any = members
            try:
                for step in path:
                    if not isinstance(value, (Mapping, list)):
                        raise KeyError(step)
                    value = value[int(step)] if isinstance(value, list) else value[step]
            except (LookupError, ValueError):
                continue
            return value
        if name not in self._required:
            return None
        found = ", ".join(f".{suffix}" for suffix in list(members)[:8])
        raise BadSample("missing_field", f"{name} is mapped to {self._written[name]}, and its members are {found}")


def _paths(written: Any, where: str) -> list[list[str]]:
    """`jpg,json[a][0]` is `[["jpg"], ["json", "a", "0"]]`."""
    matches = [_ACCESS.fullmatch(option.strip()) for option in written.split(",")] if isinstance(written, str) else []
    paths = [[match[1].lower(), *re.findall(r"\[(.+?)\]", match[2])] for match in matches if match]
    if not paths or len(paths) < len(matches):
        raise ConfigError(f"{where} cannot be {reprlib.repr(written)}. Write it like jpg, jpg,png or json[texts][0].")
    for suffix, *_ in paths:
        extension = suffix.rpartition(".")[2]
        if extension in _PICKLED + _UNREAD:
            why = "unpickling could run code from the data" if extension in _PICKLED else "that format is not supported"
            raise ConfigError(
                f"{where} names a .{extension} member, which is not read: {why}. "
                "Store the field as JSON, text or images, or unpack it in a sample_loader."
            )
    return paths


class SampleLoader:
    """The folder's own Python file. It travels as text, and runs once in each process."""

    def __init__(self, source: str, where: str) -> None:
        self._source, self._where = source, where
        if not callable(_load_function(source, where)):
            raise ConfigError(f"{where} must define the function sample_loader(raw).")

    def fingerprint(self) -> str:
        return self._source

    def __call__(self, members: ParsedMembers) -> dict[str, Any]:
        function = _load_function(self._source, self._where)
        raw = {name: members.stored[name] if isinstance(value, Unread) else value for name, value in members.items()}
        try:
            return dict(function({"__key__": members.key, **raw}))
        except Exception as error:
            raise BadSample("sample_loader_failed", f"{type(error).__name__}: {error}") from None


@cache
def _load_function(source: str, where: str) -> Any:
    module = sys.modules[where] = types.ModuleType(where)  # Dataclasses look their module up by name.
    module.__file__ = where
    try:
        exec(compile(source, where, "exec"), vars(module))
    except Exception as error:
        raise ConfigError(f"{where} failed to load: {type(error).__name__}: {error}") from error
    return getattr(module, "sample_loader", None)
