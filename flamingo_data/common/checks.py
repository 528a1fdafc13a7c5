"""Checks for what users pass in: types to declare options with, whose faults become a `ConfigError`."""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import numbers
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Annotated, Any, Callable, TypeVar, cast, overload

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from flamingo_data.errors import ConfigError, MissingExtraError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _plain_number(value: Any) -> Any:
    """1e6 and NumPy's numbers are numbers; True is not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return bool(value) if isinstance(value, np.bool_) else value
    return int(cast(float, value)) if isinstance(value, numbers.Integral) or float(value).is_integer() else float(value)


def _probability(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"must be between 0 and 1, not {value:g}.")
    return value


def _object(value: Any) -> Any:
    if value is None or isinstance(value, (str, os.PathLike, Mapping, list, tuple, numbers.Number)):
        raise PydanticCustomError("object_type", "It is plain data")
    return value


_NUMBER = BeforeValidator(_plain_number)

Integer = Annotated[int, Field(strict=True), _NUMBER]
Count = Annotated[int, Field(strict=True, ge=1), _NUMBER]
NonNegative = Annotated[int, Field(strict=True, ge=0), _NUMBER]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False), _NUMBER]
Positive = Annotated[float, Field(strict=True, allow_inf_nan=False, gt=0), _NUMBER]
Probability = Annotated[
    Number, AfterValidator(_probability), WithJsonSchema({"type": "number", "minimum": 0, "maximum": 1})
]
Flag = Annotated[bool, Field(strict=True), BeforeValidator(lambda v: bool(v) if np.isscalar(v) and v in (0, 1) else v)]
Text = Annotated[str, Field(strict=True)]
PathText = Annotated[Text, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
#: What only a program can give, such as a tokenizer. It passes through untouched.
Object = Annotated[Any, AfterValidator(_object), SkipJsonSchema()]


def option(default: Any, description: str, **settings: Any) -> Any:
    """A model's field, with the line that editors and the manual show for it."""
    return Field(default, description=description, **settings)


class Model(BaseModel):
    """A mapping in a config. A validator's `ValueError` says what is wrong with the value: "must be odd"."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, protected_namespaces=(), defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and cls.model_config["extra"] == "forbid":
            refuse_unknown(value, cls.model_fields)
        return value

    def given(self) -> dict[str, Any]:
        """The keys that the user set, without the defaults of the others."""
        return {key: value for key, value in self if key in self.model_fields_set}


class _UnknownKeyError(ValueError):
    """Holds the key, and the valid ones."""


def refuse_unknown(keys: Iterable[Any], valid: Collection[str]) -> None:
    """For a validator."""
    for key in keys:
        if key not in valid:
            raise _UnknownKeyError(key, valid)


_adapter = functools.lru_cache(TypeAdapter)  # Making one takes far longer than using it.


@overload
def validate(kind: type[T], value: Any, path: str = "", where: str = "") -> T: ...
@overload
def validate(kind: Any, value: Any, path: str = "", where: str = "") -> Any: ...
def validate(kind: Any, value: Any, path: str = "", where: str = "") -> Any:
    """`value` as the type `kind`. Messages call it `path`, or `where` when they speak of its keys."""
    respelled: set[tuple[Any, ...]] = set()
    while True:
        try:
            return _adapter(kind).validate_python(value)
        except ValidationError as error:
            # Only what would be refused is respelled, so a key that takes both text and numbers keeps what it got.
            before, value = value, _respelled(value, error, respelled)
            if value is before:
                raise ConfigError(_explain(error, value, path, where or path or "the config")) from None


def _respelled(value: Any, failure: ValidationError, done: set[tuple[Any, ...]]) -> Any:
    """A copy with "32" as 32 and 2024 as "2024" where those are wanted; `value` itself if there is no such fault."""
    for error in failure.errors():
        wrong = error["input"]
        if (right := _other_spelling(wrong, error["type"])) is not None:
            steps, found = _follow(value, error["loc"])
            if steps not in done and type(found) is type(wrong) and found == wrong:
                done.add(steps)
                value = _replaced(value, steps, right)
    return value


def _other_spelling(value: Any, fault: str) -> Any:
    if fault == "string_type":  # Not a float, which may have been written as 1.10.
        return str(value) if type(value) is int else None
    if isinstance(value, str) and fault == "bool_type":
        return {"true": True, "false": False}.get(value.strip().lower())
    if isinstance(value, str) and fault in ("int_type", "float_type"):
        for number in (int, float):
            with suppress(ValueError):
                return number(value)
    return None


def _follow(value: Any, steps: Iterable[Any]) -> tuple[tuple[Any, ...], Any]:
    """The steps that the user wrote, and where they lead; pydantic's also name the members of unions."""
    taken = []
    for step in steps:
        is_item = isinstance(value, (list, tuple)) and isinstance(step, int) and step < len(value)
        if is_item or (isinstance(value, Mapping) and step in value):
            taken.append(step)
            value = value[step]
    return tuple(taken), value


def _replaced(value: Any, steps: tuple[Any, ...], new: Any) -> Any:
    if not steps:
        return new
    copy: Any = dict(value) if isinstance(value, Mapping) else list(value)
    copy[steps[0]] = _replaced(value[steps[0]], steps[1:], new)
    return tuple(copy) if isinstance(value, tuple) else copy


def takes_keys_of(model: type[Model]) -> Callable[[F], F]:
    """Shows a model's fields as the keywords of a method that takes `**keys`, for `help` and notebooks."""

    def decorate(method: F) -> F:
        own = inspect.signature(method)
        named = [each for each in own.parameters.values() if each.kind is not each.VAR_KEYWORD]
        keywords = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, **({} if f.is_required() else {"default": f.default})
            )
            for name, f in model.model_fields.items()
            if name not in own.parameters
        ]
        vars(method)["__signature__"] = own.replace(parameters=[*named, *keywords])
        return method

    return decorate


def call_with_options(where: str, function: Callable[..., T], options: Any) -> T:
    """Call a user's function or class with these keywords, having checked that it has them."""
    options = mapping(where, options)
    parameters = list(inspect.signature(function).parameters.values())
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        known_keys(where, options, [p.name for p in named])
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in options:
            raise ConfigError(f"The key {parameter.name!r} is missing in {where}.")
    return function(**options)


# By the first word of pydantic's error type.
_KINDS = {
    "int": "a whole number",
    "bool": "true or false",
    "string": "text",
    "object": "an object",
    **dict.fromkeys(("float", "finite"), "a number, such as 0.5"),
    **dict.fromkeys(("list", "tuple", "sequence"), "a list"),
    **dict.fromkeys(("dict", "mapping", "model", "dataclass"), "a mapping of keys to values"),
}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def _explain(failure: ValidationError, given: Any, root: str, root_label: str) -> str:
    """The first fault. Each member of a union reports one; the member that got furthest is the one that was meant."""
    errors = [(_key_path(root, given, error["loc"]), error) for error in failure.errors()]
    branch = failure.errors()[0]["loc"][:1] if errors[0][0] != root else ()
    errors = [(path, error) for path, error in errors if error["loc"][: len(branch)] == branch]
    path, error = max(errors, key=lambda e: (len(re.findall(r"[^.[]+", e[0])), _kind(e[1]) is None))
    name, value, context = path or root_label, error["input"], error.get("ctx", {})
    faults = [other for at, other in errors if at == path]
    label, cause = root_label if path == root else path, context.get("error")
    if isinstance(cause, _UnknownKeyError):
        return f"Unknown key {cause.args[0]!r} in {label}. {suggestion(*cause.args)}"
    if cause:
        return str(cause) if isinstance(cause, ConfigError) else f"{name} {cause}"
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return f"The key {error['loc'][-1]!r} is missing in {label}."
    if error["type"] == "literal_error":
        choices = [re.findall(r"'([^']*)'", e["ctx"]["expected"]) for e in faults if e["type"] == error["type"]]
        return f"{name} cannot be {value!r}. {suggestion(value, set().union(*choices))}"
    if bound := next((key for key in _BOUNDS if key in context), None):
        return f"{name} must be {_BOUNDS[bound]} {context[bound]:.15g}, not {value}."
    if error["type"] == "too_short" and not value:
        return f"{name} must not be empty."
    if kinds := list(dict.fromkeys(filter(None, map(_kind, faults)))):
        hint = " In YAML, put it in quotes." if kinds == ["text"] else ""
        return f"{name} must be {' or '.join(kinds)}, not {value!r}.{hint}"
    return f"{name} cannot be {value!r}. {error['msg']}."


def _kind(error: Mapping[str, Any]) -> str | None:
    return _KINDS.get(error["type"].partition("_")[0])


def _key_path(path: str, value: Any, steps: Iterable[Any]) -> str:
    for step in _follow(value, steps)[0]:
        path = (f"{path}.{step}" if path else str(step)) if isinstance(value, Mapping) else f"{path}[{step}]"
        value = value[step]
    return path


def at_least(least: int, value: Any, name: str) -> int:
    """For a bound that follows from the tokenizer or from another option."""
    return int(validate(Annotated[Integer, Field(ge=least)], value, name))


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a mapping of keys to values, not {value!r}.")
    return dict(value)


def choice(name: str, value: Any, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise ConfigError(f"{name} cannot be {value!r}. {suggestion(value, valid)}")
    return value


def known_keys(where: str, given: Iterable[Any], valid: Collection[str]) -> None:
    for key in given:
        if key not in valid:
            raise ConfigError(f"Unknown key {key!r} in {where}. {suggestion(key, valid)}")


def suggestion(wrong: Any, valid: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(wrong).lower(), list(valid), n=1, cutoff=0.4)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}Valid: {', '.join(sorted(valid)) or 'none'}."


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
