"""The config of `flamingo-data prepare`."""

from __future__ import annotations

import os
from typing import Any, Optional, Union

from flamingo_data import checks
from flamingo_data.checks import Count, NonNegative, PathText, Text
from flamingo_data.config.files import read_config
from flamingo_data.config.sources import make_sources
from flamingo_data.errors import ConfigError
from flamingo_data.limits import Limits
from flamingo_data.tasks.context import TaskContext
from flamingo_data.text.embedding import TextEmbedder
from flamingo_data.tools.features.clips import ClipReader
from flamingo_data.tools.features.extraction import Extraction
from flamingo_data.tools.features.visual import make_visual_encoder


def read_preparation(path: str | os.PathLike[str]) -> tuple[Extraction, str | None]:
    """What to extract, and the output folder if the config names one. No model is loaded."""
    return checks.call_with_options(str(path), _preparation, read_config(path), path="")


@checks.checked
def _preparation(
    *,
    source: Any,
    visual_encoder: Union[PathText, dict[str, Any]],
    output_dir: Optional[PathText] = None,
    clips: Optional[dict[str, Any]] = None,
    text_encoder: Union[PathText, dict[str, Any], None] = None,
    dtype: Text = "bfloat16",
    seed: NonNegative = 0,
    batch_size: Count = 1,
    device: Text = "auto",
    decode_threads: Count = 4,
    cpu_threads: Count = 1,
    storage_options: Optional[dict[str, Any]] = None,
    limits: Any = None,
) -> tuple[Extraction, str | None]:
    bounds, reader = Limits.of(limits), ClipReader(clips or {})
    visual = make_visual_encoder(_options(visual_encoder), device)
    text = _text_embedder(_options(text_encoder or {}), dtype=dtype, device=device)
    only, *others = make_sources(source, reader, TaskContext(), bounds, storage_options)
    if others or only.task is not reader:
        raise ConfigError("source must be one set of shards or one manifest, with no task. Prepare each by itself.")
    return Extraction(only, visual, text, bounds, seed, batch_size, decode_threads, cpu_threads), output_dir


def _options(encoder: str | dict[str, Any]) -> dict[str, Any]:
    return {"name": encoder} if isinstance(encoder, str) else encoder


def _text_embedder(options: dict[str, Any], **shared: Any) -> TextEmbedder:
    if misplaced := next(filter(options.__contains__, shared), None):
        raise ConfigError(f"{misplaced} serves both encoders. Move it out of text_encoder, to the config's top level.")
    return checks.call_with_options("text_encoder", TextEmbedder, {**options, **shared})
