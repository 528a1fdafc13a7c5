"""The config of `flamingo-data prepare`. docs/reference/features.md explains it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Optional

from pydantic import BeforeValidator, Field

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Flag, NonNegative, PathText, option
from flamingo_data.common.limits import Limits
from flamingo_data.common.model_folders import float_dtype
from flamingo_data.config.assembly import make_sources
from flamingo_data.config.files import read_config
from flamingo_data.config.sources import Sources, StorageOptions
from flamingo_data.errors import ConfigError
from flamingo_data.tasks.context import TaskContext
from flamingo_data.text.embedding import EncodingOptions, TextEmbedder, TextEncoderOptions
from flamingo_data.tools.features.clips import ClipsOptions, make_clip_reader
from flamingo_data.tools.features.extraction import Extraction
from flamingo_data.tools.features.visual import AutoencoderOptions, CallableOptions, VisualEncoderOptions


def _visual_encoder(setting: Any) -> Any:
    """Text is an autoencoder's name. A mapping's keys tell which kind of encoder it describes."""
    setting = {"name": setting} if isinstance(setting, str) else setting
    if not isinstance(setting, Mapping):
        return setting
    return (CallableOptions if "callable" in setting else AutoencoderOptions).model_validate(setting)


def _text_encoder(setting: Any) -> Any:
    """Text is the model's name."""
    for key in EncodingOptions.model_fields:
        if isinstance(setting, Mapping) and key in setting:
            raise ConfigError(f"{key} serves both encoders. Move it out of text_encoder, to the config's top level.")
    return {"name": setting} if isinstance(setting, str) else setting


class PrepareConfig(EncodingOptions):
    """What `flamingo-data prepare` encodes, and with which models."""

    source: Sources = Field(description="One set of shards or one manifest, as a loader takes it.")
    visual_encoder: Annotated[VisualEncoderOptions, BeforeValidator(_visual_encoder)] = Field(
        description="A diffusers autoencoder, or a callable of your own."
    )
    output_dir: Optional[PathText] = option(None, "A local or mounted folder; --output-dir takes its place.")
    clips: Optional[ClipsOptions] = option(None, "The frames, size and caption that are encoded.")
    text_encoder: Annotated[Optional[TextEncoderOptions], BeforeValidator(_text_encoder)] = option(
        TextEncoderOptions(), "A T5, mT5 or umT5. With null, latents alone are stored."
    )
    empty_prompt: Flag = option(True, "Store the empty prompt's embedding with each sample, for the task's cfg.")
    seed: NonNegative = option(0, "Fixes each sample's bucket, frames and choice of caption.")
    batch_size: Count = option(1, "Samples that are encoded at a time.")
    decode_threads: Count = option(4, "Threads that decode ahead of the encoders.")
    cpu_threads: Count = option(1, "torch's threads in each process. Rounding on a CPU depends on it.")
    storage_options: StorageOptions = option(None, "Options for an object store's client.", repr=False)
    limits: Optional[Limits] = option(None, "Changes to the bounds on input and on retries.")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> PrepareConfig:
        return checks.validate(cls, read_config(path), where=str(path))


def make_extraction(config: PrepareConfig) -> Extraction:
    """Open the source and set up the encoders. No model is loaded yet."""
    limits, text = config.limits or Limits(), config.text_encoder
    reader = make_clip_reader(config.clips or ClipsOptions(), require_caption=text is not None)
    visual = config.visual_encoder.make(config.device)
    embedder = TextEmbedder(**text.given(), dtype=config.dtype, device=config.device) if text else None
    source, *others = make_sources(config.source, reader, TaskContext(), limits, config.storage_options)
    if others or source.task is not reader:
        raise ConfigError("source must be one set of shards or one manifest, with no task. Prepare each by itself.")
    return Extraction(
        source,
        visual,
        embedder,
        dtype=float_dtype("dtype", config.dtype),
        empty_prompt=config.empty_prompt,
        limits=limits,
        seed=config.seed,
        batch_size=config.batch_size,
        decode_threads=config.decode_threads,
        cpu_threads=config.cpu_threads,
    )
