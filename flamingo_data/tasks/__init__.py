"""The built-in tasks. Each is a class or function that takes a `TaskContext`, then its options by keyword."""

from __future__ import annotations

import copy
import inspect
import logging
from dataclasses import replace
from typing import Any

from flamingo_data.common import checks
from flamingo_data.errors import ConfigError
from flamingo_data.media.recipes import Recipe, is_from_transformers
from flamingo_data.media.seeding import seeded_if_random
from flamingo_data.task import Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.images import ImageTask
from flamingo_data.tasks.processor import WITH_PROCESSOR

logger = logging.getLogger("flamingo_data")

# By name, so that a task's libraries load only when it is used.
BUILT_IN = {
    "caption": "flamingo_data.tasks.caption:CaptionTask",
    "clip": "flamingo_data.tasks.clip:ClipTask",
    "text": "flamingo_data.tasks.text:TextTask",
    "mmc4": "flamingo_data.tasks.mmc4:Mmc4Task",
    "conversation": "flamingo_data.tasks.conversation:make_conversation_task",
    "interleaved": "flamingo_data.tasks.interleaved:InterleavedTask",
    "video": "flamingo_data.tasks.video:make_video_task",
    "features": "flamingo_data.tasks.features:make_features_task",
}
#: The models of the tasks whose factory takes its options as one object.
_OPTIONS = {
    "video": "flamingo_data.tasks.video:VideoTaskOptions",
    "features": "flamingo_data.tasks.features:FeaturesTaskOptions",
}


def options_of(name: str, factory: Any) -> type[checks.Model]:
    return checks.import_object(name, _OPTIONS[name]) if name in _OPTIONS else checks.options_model(factory)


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
        name = checks.choice(f"{where}.type", name, BUILT_IN)
        if context.processor is not None and name not in WITH_PROCESSOR:
            raise ConfigError(f"The {name} task takes no processor. These do: {', '.join(WITH_PROCESSOR)}.")
        factory = checks.import_object(where, (BUILT_IN if context.processor is None else WITH_PROCESSOR)[name])
        if name in _OPTIONS:
            return factory(context, checks.validate(options_of(name, factory), options, where, f"{where} ({name})"))
        return checks.call_with_options(f"{where} ({name})", factory, options, context, path=where)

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
    task = checks.call_with_options(f"{where} ({name})", factory, options, path=where)
    return _with_transform(task, context, isinstance(options.get("image_processor"), Recipe))


def defaults_of(name: Any, has_processor: bool) -> dict[str, Any]:
    """The options of a built-in task, each with its default. Empty for any other task."""
    path = (WITH_PROCESSOR if has_processor else BUILT_IN).get(name) if isinstance(name, str) else None
    if not path:
        return {}
    factory = checks.import_object("task", path.replace("make_conversation_task", "ConversationTask"))
    return {key: field.default for key, field in options_of(name, factory).model_fields.items()}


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
