"""The config of `flamingo-data prepare`."""

from __future__ import annotations

import os
from typing import Annotated, Any, Optional

from pydantic import BeforeValidator

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Flag, NonNegative, PathText, Text
from flamingo_data.common.limits import Limits
from flamingo_data.common.model_folders import float_dtype
from flamingo_data.config.assembly import make_sources
from flamingo_data.config.files import read_config
from flamingo_data.config.sources import Sources, StorageOptions
from flamingo_data.errors import ConfigError
from flamingo_data.tasks.context import TaskContext
from flamingo_data.text.embedding import TextEmbedder
from flamingo_data.tools.features.clips import make_clip_reader
from flamingo_data.tools.features.extraction import Extraction
from flamingo_data.tools.features.visual import Autoencoder, UsersEncoder

# An encoder's options, or only its name.
_Encoder = Annotated[dict[str, Any], BeforeValidator(lambda given: {"name": given} if type(given) is str else given)]


def read_preparation(path: str | os.PathLike[str]) -> tuple[Extraction, str | None]:
    """What to extract, and the output folder if the config names one. No model is loaded."""
    return checks.call_with_options(str(path), _preparation, read_config(path), path="")


@checks.checked
def _preparation(
    *,
    source: Sources,
    visual_encoder: _Encoder,
    output_dir: Optional[PathText] = None,
    clips: Optional[dict[str, Any]] = None,
    text_encoder: Optional[_Encoder] = {},  # noqa: B006 (it is only read)
    empty_prompt: Flag = True,
    dtype: Text = "bfloat16",
    seed: NonNegative = 0,
    batch_size: Count = 1,
    device: Text = "auto",
    decode_threads: Count = 4,
    cpu_threads: Count = 1,
    storage_options: StorageOptions = None,
    limits: Optional[Limits] = None,
) -> tuple[Extraction, str | None]:
    bounds, reader = limits or Limits(), make_clip_reader(clips or {}, require_caption=text_encoder is not None)
    kind = UsersEncoder if "callable" in visual_encoder else Autoencoder
    visual = checks.call_with_options("visual_encoder", kind, visual_encoder, device)
    own, shared = text_encoder or {}, {"dtype": dtype, "device": device}
    if misplaced := next(filter(own.__contains__, shared), None):
        raise ConfigError(f"{misplaced} serves both encoders. Move it out of text_encoder, to the config's top level.")
    text = None if text_encoder is None else checks.call_with_options("text_encoder", TextEmbedder, {**own, **shared})
    only, *others = make_sources(source, reader, TaskContext(), bounds, storage_options)
    if others or only.task is not reader:
        raise ConfigError("source must be one set of shards or one manifest, with no task. Prepare each by itself.")
    as_stored, threads = float_dtype("dtype", dtype), (decode_threads, cpu_threads)
    return Extraction(only, visual, text, as_stored, empty_prompt, bounds, seed, batch_size, *threads), output_dir
