"""Tokenizers and image processors that a config names. An object that the caller made passes through."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import ConfigError
from flamingo_data.media.pixels import Normalization
from flamingo_data.media.recipes import CLIP_MEAN, CLIP_STD, Recipe


def make_tokenizer(setting: Any) -> Any:
    """From a hub name or a folder, a mapping of `name` and tokens to add, or a list of those."""
    if isinstance(setting, (list, tuple)):
        return [make_tokenizer(one) for one in setting]
    if isinstance(setting, (str, os.PathLike)):
        setting = {"name": setting}
    return checks.call_with_options("tokenizer", _tokenizer, setting) if isinstance(setting, Mapping) else setting


def make_image_processor(setting: Any) -> Any:
    """From a hub name or a folder, or a mapping of `size`, `mean`, `std` and `interpolation`."""
    if isinstance(setting, (str, os.PathLike)):
        return _pretrained("AutoImageProcessor", "image_processor", setting)
    return checks.call_with_options("image_processor", _recipe, setting) if isinstance(setting, Mapping) else setting


def _tokenizer(name: str, special_tokens: Sequence[str] = (), pad_token: str | None = None) -> Any:
    if not isinstance(special_tokens, (list, tuple)):
        raise ConfigError('tokenizer.special_tokens must be a list, such as ["<|endofchunk|>", "<image>"].')
    tokens = [checks.string("tokenizer.special_tokens", token) for token in special_tokens]
    tokenizer = _pretrained("AutoTokenizer", "tokenizer", name)
    if tokens:
        tokenizer.add_special_tokens({"additional_special_tokens": tokens})
    if pad_token is not None and tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": checks.string("tokenizer.pad_token", pad_token)})
    return tokenizer


def _pretrained(auto_class: str, what: str, name: Any) -> Any:
    import transformers

    try:
        return getattr(transformers, auto_class).from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except Exception as error:  # The hub's client and transformers raise many kinds for a wrong name.
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot load the {what} {name!r}: {reason} Name a saved folder or a hub model.") from error


def _recipe(size: int = 224, mean: Any = CLIP_MEAN, std: Any = CLIP_STD, interpolation: str = "bicubic") -> Recipe:
    def channels(name: str, values: Any, check: Any) -> tuple[float, ...]:
        values = values if isinstance(values, (list, tuple)) else [values] * 3
        if len(values) != 3:
            raise ConfigError(f"image_processor.{name} must be one number, or three for red, green and blue.")
        return tuple(check(f"image_processor.{name}", value) for value in values)

    size = checks.whole_number("image_processor.size", size)
    cubic = checks.choice("image_processor.interpolation", interpolation, ("bicubic", "bilinear")) == "bicubic"
    normalization = Normalization(channels("mean", mean, checks.number), channels("std", std, checks.positive))
    return Recipe(size, (size, size), cubic, normalization)
