"""The options of the tasks on documents, and the defaults that differ by format."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, Optional

from pydantic import create_model

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Model, Probability, Text, option
from flamingo_data.documents import READERS
from flamingo_data.documents.document import CHAT, TEXT
from flamingo_data.documents.reader import Reader
from flamingo_data.errors import ConfigError
from flamingo_data.formats import PROCESSOR, formats_by_name
from flamingo_data.formats.format import Format


class CuttingOptions(Model):
    """A task has those that mean something for its reader."""

    format: Text = option("openflamingo", "What the model wants: a format's name, or module:Class.")
    max_tokens: Count = option(2048, "Tokens in an example, with those of its images.")
    max_images: Count = option(6, "Images in an example.")
    max_num_images: Count = option(6, "Images in an example.")
    flip_probability: Probability = option(0.0, "The chance that an image is mirrored. A chat's images flip together.")


class TaskRecipe(NamedTuple):
    """How a task is usually run in one format."""

    defaults: Mapping[str, Any] = {}
    #: Whether a batch is always as wide as `max_tokens`, and always has slots for the most images.
    fixed_tokens: bool = False
    fixed_images: bool = False
    #: Whether images are (B, N, 1, C, H, W) in a batch that has slots.
    frame_axis: bool = True
    #: Settings that stored states lack. One that is an option is held against a state once it is not the default.
    not_in_states: tuple[str, ...] = ()


_OF_IMAGES = ("format", "placeholder", "aspect", "splits")
_MMC4_DEFAULTS = {"max_tokens": 256, "flip_probability": 0.5, "single_image_drop_probability": 0.5}
#: By task and format.
RECIPES = {
    ("caption", "openflamingo"): TaskRecipe(
        {"max_tokens": 32, "flip_probability": 0.5}, frame_axis=False, not_in_states=(*_OF_IMAGES, "tokenizer")
    ),
    ("mmc4", "openflamingo"): TaskRecipe(
        _MMC4_DEFAULTS, fixed_tokens=True, fixed_images=True, frame_axis=False, not_in_states=_OF_IMAGES
    ),
    ("interleaved", "openflamingo"): TaskRecipe(fixed_images=True, not_in_states=("splits",)),
    ("interleaved", "neva"): TaskRecipe(fixed_images=True, not_in_states=("splits",)),
    ("text", "plain"): TaskRecipe(not_in_states=("format", "tokenizer")),
    ("conversation", "neva"): TaskRecipe(not_in_states=("format", "flip_probability", "splits")),
    ("conversation", PROCESSOR): TaskRecipe(not_in_states=("splits",)),
}
#: By the kind of document, whatever the format.
_DEFAULTS: dict[str, dict[str, Any]] = {TEXT: {"format": "plain"}, CHAT: {"format": "neva", "max_images": 16}}


def recipe_of(task: str, format_class: type[Format]) -> TaskRecipe:
    return RECIPES.get((task, format_class.name), TaskRecipe())


def reader_of(task: str) -> type[Reader]:
    reader: type[Reader] = checks.import_object("task", READERS[task])
    return reader


def formats_for(task: str) -> list[type[Format]]:
    """Those that can write its documents, with the default first and the processor's last."""
    kind = reader_of(task).kind
    others = [each for each in formats_by_name().values() if kind in each.options_models]
    return [*dict.fromkeys([format_of(task, None, False), *others]), format_of(task, None, True)]


def format_of(task: str, name: Any, has_processor: bool) -> type[Format]:
    kind = reader_of(task).kind
    if has_processor:
        name = "flamingo_data.formats.processor.format:ProcessorFormat"
    elif name is None:
        name = _DEFAULTS.get(kind, {}).get("format", CuttingOptions.model_fields["format"].default)
    if ":" in str(name):
        found = checks.import_object("task.format", name)
        if not (isinstance(found, type) and issubclass(found, Format)):
            raise ConfigError(f"task.format {name!r} must name a subclass of flamingo_data.formats.format.Format.")
    else:
        found = formats_by_name()[checks.choice("task.format", name, formats_by_name())]
    if kind not in found.options_models:
        able = ", ".join(name for name, each in formats_by_name().items() if kind in each.options_models)
        raise ConfigError(f"The format {name!r} cannot write a {kind}. For the {task} task, choose from {able}.")
    return found


@cache
def options_model(task: str, format_class: type[Format]) -> type[Model]:
    """The shared options, the reader's and the format's, as one model."""
    reader = reader_of(task)
    shared = ["format", "max_tokens", reader.max_images, "flip_probability" if reader.max_images else None]
    fields = {name: field for name, field in CuttingOptions.model_fields.items() if name in shared}
    fields.update({**reader.options_model.model_fields, **format_class.options_models[reader.kind].model_fields})
    defaults = {**_DEFAULTS.get(reader.kind, {}), **recipe_of(task, format_class).defaults}
    declared: dict[str, Any] = {
        name: (field.rebuild_annotation(), option(defaults.get(name, field.default), field.description or ""))
        for name, field in fields.items()
    }
    if format_class.name == PROCESSOR:
        del declared["format"]
        declared["max_tokens"] = Optional[Count], option(None, "Tokens in an example; by default a row's, or 2,048.")
    model: type[Model] = create_model(f"{task}_{format_class.name}", __base__=Model, **declared)
    return model
