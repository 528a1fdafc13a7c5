"""Tokenizers and processors that a config names. An object that the caller made passes through."""

from __future__ import annotations

import os
from typing import Annotated, Any, Literal, Optional, Union

from pydantic import AfterValidator, Field

from flamingo_data.common.checks import Count, Model, Number, Object, PathText, Positive, Text, as_list, option


class TokenizerConfig(Model):
    """A saved tokenizer, and tokens to add to it."""

    name: PathText = Field(description="A hub name or a folder.")
    special_tokens: list[Text] = option([], 'Tokens to add, such as ["<|endofchunk|>", "<image>"].')
    pad_token: Optional[Text] = option(None, "Added if the tokenizer has no pad token.")


def _for_each_channel(value: Any) -> tuple[float, ...]:
    if isinstance(value, list) and len(value) != 3:
        raise ValueError("must be one number, or three for red, green and blue.")
    return tuple((as_list(value) * 3)[:3])


_Mean = Annotated[Union[Number, list[Number]], AfterValidator(_for_each_channel)]
_Std = Annotated[Union[Positive, list[Positive]], AfterValidator(_for_each_channel)]


class ImageProcessorConfig(Model):
    """Resizes the short side, crops the centre and normalises."""

    size: Count = option(224, "The side of the square, in pixels.")
    mean: Optional[_Mean] = option(None, "One number, or one for each channel; by default CLIP's.")
    std: Optional[_Std] = option(None, "One number, or one for each channel; by default CLIP's.")
    interpolation: Literal["bicubic", "bilinear"] = option("bicubic", "The filter that resizes.")


class ProcessorConfig(Model):
    """A saved Hugging Face processor, and changes to its settings."""

    name: PathText = Field(description="A hub name or a folder.")
    options: dict[str, Any] = option({}, "Keywords for from_pretrained, such as size: {longest_edge: 1024}.")


# In this order, so that nothing tries to read a tokenizer as a list.
_Tokenizer = Union[Object, PathText, TokenizerConfig, None]
TokenizerSetting = Annotated[Union[_Tokenizer, list[_Tokenizer]], Field(union_mode="left_to_right")]
ImageProcessorSetting = Union[Object, PathText, ImageProcessorConfig, None]
ProcessorSetting = Union[Object, PathText, ProcessorConfig, None]


def make_tokenizer(setting: TokenizerSetting) -> Any:
    if isinstance(setting, list):
        return [make_tokenizer(one) for one in setting]
    if isinstance(setting, str):
        setting = TokenizerConfig(name=setting)
    if not isinstance(setting, TokenizerConfig):
        return setting
    tokenizer = _pretrained("AutoTokenizer", "tokenizer", setting.name)
    if setting.special_tokens:
        tokenizer.add_special_tokens({"additional_special_tokens": list(setting.special_tokens)})
    if setting.pad_token is not None and tokenizer.pad_token is None:
        tokenizer.add_special_tokens({"pad_token": setting.pad_token})
    return tokenizer


def make_image_processor(setting: Any) -> Any:
    from flamingo_data.media.pixels import Normalization
    from flamingo_data.media.recipes import CLIP_MEAN, CLIP_STD, Recipe

    if not isinstance(setting, ImageProcessorConfig):
        return _pretrained("AutoImageProcessor", "image_processor", setting) if isinstance(setting, str) else setting
    normalization = Normalization(tuple(as_list(setting.mean or CLIP_MEAN)), tuple(as_list(setting.std or CLIP_STD)))
    return Recipe(setting.size, (setting.size, setting.size), setting.interpolation == "bicubic", normalization)


def make_processor(setting: ProcessorSetting) -> Any:
    if isinstance(setting, str):
        setting = ProcessorConfig(name=setting)
    if not isinstance(setting, ProcessorConfig):
        return setting
    return _pretrained("AutoProcessor", "processor", setting.name, **setting.options)


def _pretrained(auto_class: str, key: str, name: str, /, **options: Any) -> Any:
    import transformers

    from flamingo_data.common.model_folders import ModelFolder

    load = getattr(transformers, auto_class).from_pretrained
    return ModelFolder(key, os.path.expanduser(name)).load(load, **{**options, "trust_remote_code": False})
