"""The built-in tasks. Each is a class or function that takes a `TaskContext`, then its options by keyword."""

from __future__ import annotations

import inspect
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import ConfigError
from flamingo_data.task import Task
from flamingo_data.tasks.context import TaskContext

# By name, so that a task's libraries load only when it is used.
BUILT_IN = {
    "caption": "flamingo_data.tasks.caption:CaptionTask",
    "mmc4": "flamingo_data.tasks.mmc4:Mmc4Task",
    "conversation": "flamingo_data.tasks.conversation:make_conversation_task",
    "interleaved": "flamingo_data.tasks.interleaved:InterleavedTask",
    "video": "flamingo_data.tasks.video:make_video_task",
    "features": "flamingo_data.tasks.features:FeaturesTask",
}


def make_task(setting: Any, context: TaskContext, where: str = "task") -> Task:
    """From a `Task`, a type's name, or a mapping of `type` and options. A user's type is written `module:Class`."""
    if isinstance(setting, Task):
        return setting
    if isinstance(setting, type):
        raise ConfigError(f"{where} must be an instance, not a class: write {setting.__name__}().")
    options = {"type": setting} if isinstance(setting, str) else checks.mapping(where, setting)
    if "type" not in options:
        raise ConfigError(f"The key 'type' is missing in {where}. Valid types: {', '.join(BUILT_IN)}.")
    name = checks.string(f"{where}.type", options.pop("type"))
    if ":" not in name:
        factory = checks.import_object(where, BUILT_IN[checks.choice(f"{where}.type", name, BUILT_IN)])
        return checks.call_with_options(f"{where} ({name})", factory, options, context)

    factory = checks.import_object(f"{where}.type", name)
    if not (isinstance(factory, type) and issubclass(factory, Task)):
        raise ConfigError(f"{where}.type {name!r} must name a subclass of flamingo_data.Task.")
    offered = {"tokenizer": context.tokenizer, "image_processor": context.image_processor}
    wanted = {key: value for key, value in offered.items() if key in inspect.signature(factory).parameters}
    return checks.call_with_options(f"{where} ({name})", factory, {**wanted, **options})
