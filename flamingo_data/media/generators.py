"""Finds the random generators that a transform keeps for itself, as Albumentations' do, and seeds them."""

from __future__ import annotations

import logging
import random
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Callable, Union

import numpy as np
import torch

Generator = Union[random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator]

_KINDS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
#: The process's own generators are seeded apart from these.
_SHARED = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)
_PLAIN = frozenset([type(None), bool, int, float, str, bytes])
_OPAQUE = (ModuleType, np.ndarray, torch.Tensor, logging.Logger, random.SystemRandom)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def private_generators(transform: Any) -> dict[str, Generator]:
    """Each generator within reach of `transform`, under the path that leads to it, which is the same in any process.

    It follows attributes, containers and closures, and the global variables that the user's own code names.
    """
    found: dict[str, Generator] = {}
    seen = {id(each): each for each in _SHARED}  # Holding the objects keeps their ids from being used again.
    package, waiting = _package_of(transform), deque([("", transform)])
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen or issubclass(type(value), _OPAQUE):
            continue
        seen[id(value)] = value
        if issubclass(type(value), _KINDS):
            found[path + "'" * sum(other.rstrip("'") == path for other in found)] = value
        else:
            waiting += [(f"{path}/{name}", part) for name, part in _parts(value, package) if type(part) not in _PLAIN]
    return found


def reseed(generator: Generator, seed: int) -> Callable[[], object]:
    """Seed it in place. Returns a function that puts it back as it was."""
    undo: Callable[[], object]
    if isinstance(generator, random.Random):
        undo = partial(generator.setstate, generator.getstate())
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        undo = partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
        undo = partial(generator.set_state, state)
        generator.set_state(getattr(np.random, state["bit_generator"])(seed).state)
    else:
        undo = partial(setattr, generator, "state", generator.state)
        generator.state = type(generator)(seed).state
    return undo


def _parts(value: Any, package: str) -> Iterator[tuple[object, Any]]:
    """Yield the name and value of each object that `value` refers to."""
    kind = type(value)  # Proxies give another `__class__`, and may load a library to find it.
    if issubclass(kind, np.random.Generator):
        yield "bits", value.bit_generator
    elif issubclass(kind, dict):
        entries = enumerate(list(dict.items(value)))
        yield from ((key if type(key) is str else number, part) for number, (key, part) in entries)
    elif issubclass(kind, (list, tuple, deque)):
        yield from enumerate(list(value))
    elif kind in (MethodType, BuiltinMethodType):
        yield from (("self", value.__self__), ("function", getattr(value, "__func__", None)))
    elif issubclass(kind, partial):
        yield from (("function", value.func), ("arguments", value.args), ("keywords", value.keywords))
    elif kind is FunctionType:
        yield from _parts_of_function(value, package)
    if issubclass(kind, type):
        if _is_own_class(value, package):
            yield from (*vars(value).items(), ("bases", value.__bases__))
        return
    yield "class", kind
    with suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").items())
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):
                    yield name, slot.__get__(value)


def _parts_of_function(function: FunctionType, package: str) -> Iterator[tuple[object, Any]]:
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # It is not assigned yet.
            yield name, cell.cell_contents
    if not _is_own(function, package):
        return
    names = sorted(_names_in(function.__code__))
    for name, value in _named(function.__globals__, names):
        yield name, value
        if isinstance(value, ModuleType):
            yield from ((f"{name}.{inner}", part) for inner, part in _named(vars(value), names))


def _named(variables: Mapping[str, Any], names: list[str]) -> list[tuple[str, Any]]:
    return [(name, variables[name]) for name in names if name in variables]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_own(function: FunctionType, package: str) -> bool:
    """Whether the user wrote it. Through a library's global variables, all of the process is within reach."""
    file = function.__code__.co_filename
    return _package_of(function) == package or not file.startswith((*_LIBRARY_FOLDERS, "<frozen", "<string>"))


def _is_own_class(kind: type, package: str) -> bool:
    return any(type(each) is FunctionType and _is_own(each, package) for each in vars(kind).values())


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]
