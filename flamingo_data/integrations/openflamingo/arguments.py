"""The attributes of a train script's `args` that `get_data` reads, and our optional flags for its parser."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Optional, TypeVar, Union, get_args, get_origin

from pydantic import Field, create_model

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Model, NonNegative, Number, Probability, option
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.errors import ConfigError
from flamingo_data.tasks import defaults_of

_A = TypeVar("_A", bound="Arguments")
_CAPTION, _MMC4 = (defaults_of(task, {}, has_processor=False) for task in ("caption", "mmc4"))

#: The loader's keys that are flags of ours, each with `data_` before it.
_KEYS_WITH_A_FLAG = (
    "lanes",
    "state_dir",
    "window_bytes",
    "fast_decode",
    "on_shard_error",
    "on_task_error",
    "limits",
    "storage_options",
    "start_method",
    "shuffle",
    "on_change",
    "cache",
    "processes",
)
#: The attributes that are passed on to the loader as they are, and their keys there.
_LOADER_KEYS = {
    "dataset_resampled": "resampled",
    **{key: key for key in ("seed", "rank", "world_size")},
    **{f"data_{key}": key for key in _KEYS_WITH_A_FLAG},
}


def _loader_field(key: str) -> Any:
    field = LoaderConfig.model_fields[key]
    return field.rebuild_annotation(), option(field.default, str(field.description), repr=field.repr)


# Their types, defaults and descriptions are the loader's own.
_PassedOn: Any = create_model(
    "_PassedOn", __base__=Model, **{name: _loader_field(key) for name, key in _LOADER_KEYS.items()}
)


class Arguments(_PassedOn):
    """What both of OpenFlamingo's loaders read."""

    workers: NonNegative = option(1, "Threads that prepare a rank's samples; 0 runs in the trainer's.")
    data_epoch_mode: Literal["continue", "restart"] = option("continue", "Where an epoch starts.")
    data_flip_probability: Probability = option(_CAPTION["flip_probability"], "The chance of mirroring an image.")

    @classmethod
    def of(cls: type[_A], args: Any) -> _A:
        """From any object with attributes. One that is None counts as unset, and those of other names are ignored."""
        given = {name: value for name in cls.model_fields if (value := getattr(args, name, None)) is not None}
        for name, field in cls.model_fields.items():
            if field.is_required() and name not in given:
                raise ConfigError(f"args.{name} is not set. Pass --{name}.")
        return checks.validate(cls, given, "args")

    def loader_keys(self) -> dict[str, Any]:
        passed_on = {_LOADER_KEYS[name]: value for name, value in self.given().items() if name in _LOADER_KEYS}
        return {**passed_on, "workers": self.workers, "epoch_mode": self.data_epoch_mode}


class LaionArguments(Arguments):
    """What the `image_text` loader reads."""

    laion_shards: Any = Field(description="A shard pattern.")
    batch_size_laion: Count = Field(description="Samples in each rank's batch.")
    train_num_samples_laion: Optional[NonNegative] = option(None, "In an epoch; by default the recorded size.")
    laion_max_tokens: Count = option(_CAPTION["max_tokens"], "Tokens at which a caption is cut.")


class Mmc4Arguments(Arguments):
    """What the `mmc4` loader reads."""

    mmc4_shards: Any = Field(description="A shard pattern.")
    batch_size_mmc4: Count = Field(description="Documents in each rank's batch.")
    train_num_samples_mmc4: Optional[NonNegative] = option(None, "In an epoch; by default the recorded size.")
    mmc4_textsim_threshold: Number = Field(description="The least similarity at which an image is kept.")
    mmc4_min_num_images: NonNegative = option(_MMC4["min_num_images"], "A document with fewer images is skipped.")
    mmc4_max_num_images: Count = option(_MMC4["max_num_images"], "Images at which a document is cut.")
    mmc4_max_tokens: Count = option(_MMC4["max_tokens"], "Tokens at which a document is cut.")


def add_data_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the optional flags that flamingo_data reads beyond OpenFlamingo's own."""
    group = parser.add_argument_group("flamingo_data")
    for name, field in {**LaionArguments.model_fields, **Mmc4Arguments.model_fields}.items():
        if name.startswith("data_") or name.endswith("_max_tokens"):
            parsing = _parsing(field.annotation)
            is_json = parsing.get("type") is json.loads
            text = f"{field.description}{' As JSON.' if is_json else ''}"
            group.add_argument(f"--{name}", default=None if is_json else field.default, help=text, **parsing)
    return parser


def _parsing(annotation: Any) -> dict[str, Any]:
    """The keywords that make argparse read a value of this type. A mapping is written as JSON."""
    for kind in _unwrapped(annotation):
        if get_origin(kind) is Literal:
            return {"choices": get_args(kind)}
        if kind is bool:
            return {"action": "store_true"}
        if kind in (int, float, str):
            return {"type": kind}
    return {"type": json.loads}


def _unwrapped(annotation: Any) -> Iterator[Any]:
    """A type, and then what is inside each `Optional` or `Annotated` around it."""
    yield annotation
    if get_origin(annotation) in (Union, Annotated):
        yield from _unwrapped(get_args(annotation)[0])
