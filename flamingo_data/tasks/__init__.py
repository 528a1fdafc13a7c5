"""The built-in tasks, and how a config's `task` becomes one."""

from __future__ import annotations

import copy
import inspect
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from flamingo_data.common import checks
from flamingo_data.documents import READERS
from flamingo_data.errors import ConfigError
from flamingo_data.formats.flamingo import FlamingoFormat
from flamingo_data.formats.format import Format
from flamingo_data.media.recipes import Recipe, is_from_transformers
from flamingo_data.media.seeding import seeded_if_random
from flamingo_data.task import Task
from flamingo_data.tasks.caption import CaptionTask
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.document import DocumentTask
from flamingo_data.tasks.images import ImageTask
from flamingo_data.tasks.preference import PreferenceTask
from flamingo_data.tasks.prompts import PromptTask
from flamingo_data.tasks.recipes import format_of, formats_for, options_model

logger = logging.getLogger("flamingo_data")


class _OtherTask(NamedTuple):
    """By name, so that its libraries load only when it is used."""

    factory: str
    options: str


#: Those that do not go through a reader and a format.
_OTHERS = {
    "clip": _OtherTask("flamingo_data.tasks.clip:ClipTask", "flamingo_data.tasks.clip:ClipOptions"),
    "video": _OtherTask("flamingo_data.tasks.video:make_video_task", "flamingo_data.tasks.video:VideoTaskOptions"),
    "features": _OtherTask(
        "flamingo_data.tasks.features:make_features_task", "flamingo_data.tasks.features:FeaturesTaskOptions"
    ),
}
BUILT_IN = (*READERS, *_OTHERS)


def make_task(setting: Any, context: TaskContext, where: str = "task") -> Task:
    """From a `Task`, a type's name, or a mapping of `type` and options. A user's type is written `module:Class`."""
    if isinstance(setting, Task):
        return _with_transform(setting, context)
    if isinstance(setting, type):
        raise ConfigError(f"{where} must be an instance, not a class: write {setting.__name__}().")
    options = {"type": setting} if isinstance(setting, str) else checks.mapping(where, setting)
    if "type" not in options:
        raise ConfigError(f"The key 'type' is missing in {where}. Valid types: {', '.join(BUILT_IN)}.")
    name = checks.validate(checks.Text, options.pop("type"), f"{where}.type")
    if ":" not in name:
        return _built_in(checks.choice(f"{where}.type", name, BUILT_IN), options, context, where)

    factory = checks.import_object(f"{where}.type", name)
    if not (isinstance(factory, type) and issubclass(factory, Task)):
        raise ConfigError(f"{where}.type {name!r} must name a subclass of flamingo_data.Task.")
    wanted = inspect.signature(factory).parameters
    if "tokenizer" in wanted:
        options.setdefault("tokenizer", context.tokenizer)
    if "processor" in wanted:
        options.setdefault("processor", context.processor)
    if "image_processor" in wanted and "image_processor" not in options:
        options["image_processor"] = _callable_processor(context, wanted["image_processor"])
    task = checks.call_with_options(f"{where} ({name})", factory, options)
    return _with_transform(task, context, isinstance(options.get("image_processor"), Recipe))


def options_models(name: str) -> list[type[checks.Model]]:
    """Of a built-in task, one for each format that it can have. The default's comes first."""
    if name in _OTHERS:
        return [checks.import_object(name, _OTHERS[name].options)]
    return [options_model(name, each) for each in formats_for(name)]


def defaults_of(name: Any, given: Mapping[str, Any], has_processor: bool) -> dict[str, Any]:
    """The options that a built-in task has with these set, each with its default. Empty for any other task."""
    if name not in BUILT_IN:
        return {}
    name, given = _without_alias(name, given, has_processor)
    is_other = name in _OTHERS
    model = (
        options_models(name)[0]
        if is_other
        else options_model(name, format_of(name, given.get("format"), has_processor))
    )
    return {key: field.default for key, field in model.model_fields.items()}


def _built_in(name: str, given: Mapping[str, Any], context: TaskContext, where: str) -> Task:
    has_processor = context.processor is not None
    if name in _OTHERS:
        if has_processor:
            raise ConfigError(f"The {name} task takes no processor. These do: {', '.join(READERS)}.")
        options = checks.validate(options_models(name)[0], given, where, f"{where} ({name})")
        task: Task = checks.import_object(where, _OTHERS[name].factory)(context, options)
        return task
    name, given = _without_alias(name, given, has_processor)
    format_class = format_of(name, given.get("format"), has_processor)
    options = checks.validate(options_model(name, format_class), given, where, f"{where} ({name})")
    return _task_class(name, format_class, options)(context, name, format_class, options)


def _task_class(name: str, format_class: type[Format], options: Any) -> type[DocumentTask]:
    if name == "caption" and format_class is FlamingoFormat:
        return CaptionTask
    if name == "preference":
        return PreferenceTask
    return PromptTask if getattr(options, "prompts_only", False) else DocumentTask


def _without_alias(name: str, given: Mapping[str, Any], has_processor: bool) -> tuple[str, Mapping[str, Any]]:
    """NeVA counts `interleaved` among its templates. Here that is a task of its own."""
    if has_processor or (name, given.get("template")) != ("conversation", "interleaved"):
        return name, given
    return "interleaved", {"format": "neva", **{key: value for key, value in given.items() if key != "template"}}


def _callable_processor(context: TaskContext, parameter: inspect.Parameter) -> Any:
    processor = context.image_processor
    if context.uint8_images and not is_from_transformers(processor) and (recipe := context.transform.recipe):
        return replace(recipe, uint8=True)
    # A task that gives the parameter a default has its own way to do without.
    return Recipe() if processor is None and parameter.default is parameter.empty else seeded_if_random(processor)


def _with_transform(task: Task, context: TaskContext, has_recipe: bool = False) -> Task:
    if isinstance(task, ImageTask):
        if not hasattr(task, "transform"):
            task = copy.copy(task)  # The user's object may serve another loader too.
            task.transform = context.transform
    elif context.uint8_images and not (has_recipe or task.normalization):
        logger.warning(
            f"uint8_images cannot reach the images of {type(task).__name__}, so they arrive as it makes them. "
            "Unless those are bytes, derive it from flamingo_data.ImageTask, or turn the option off."
        )
    return task
