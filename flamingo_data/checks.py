"""Checks for what users pass in. Each returns the value, or raises a `ConfigError` that names it."""

from __future__ import annotations

import difflib
import importlib
import inspect
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any, Callable, TypeVar

from flamingo_data.errors import ConfigError, MissingExtraError

T = TypeVar("T")


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise ConfigError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ConfigError(f"{name} must be a number, such as 0.5, not {value!r}.")
    if not least <= float(value) <= most:
        bounds = f"at least {least:g}" if most == math.inf else f"between {least:g} and {most:g}"
        raise ConfigError(f"{name} must be {bounds}, not {value}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if number(name, value) <= 0:
        raise ConfigError(f"{name} must be above 0, not {value}.")
    return float(value)


def probability(name: str, value: Any) -> float:
    return number(name, value, 0, 1)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ConfigError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be text, not {value!r}. In YAML, put it in quotes.")
    return value


def choice(name: str, value: Any, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise ConfigError(f"{name} cannot be {value!r}. {suggestion(value, valid)}")
    return value


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a mapping of keys to values, not {value!r}.")
    return dict(value)


def known_keys(where: str, given: Iterable[Any], valid: Collection[str]) -> None:
    for key in given:
        if key not in valid:
            raise ConfigError(f"Unknown key {key!r} in {where}. {suggestion(key, valid)}")


def suggestion(wrong: Any, valid: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(wrong).lower(), list(valid), n=1, cutoff=0.4)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Valid: {', '.join(sorted(valid)) or 'none'}."


def call_with_options(where: str, function: Callable[..., T], options: Any, *arguments: Any) -> T:
    """Call `function(*arguments, **options)`, having checked the keys against its signature."""
    options = mapping(where, options)
    parameters = list(inspect.signature(function).parameters.values())[len(arguments) :]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        known_keys(where, options, [p.name for p in named])
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in options:
            raise ConfigError(f"The key {parameter.name!r} is missing in {where}.")
    return function(*arguments, **options)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the {extra!r} extra ({error}). Run: pip install 'flamingo_data[{extra}]'"
        ) from error


def import_object(name: str, path: str) -> Any:
    """Return what `package.module:attribute` names."""
    module, _, attribute = path.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{name} {path!r} cannot be imported: {error}. Write it as module:name, with the module on PYTHONPATH."
        ) from error


def as_list(value: Any) -> list[Any]:
    """For a value that may be none, one or several."""
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]
