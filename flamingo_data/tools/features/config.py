"""The config of `flamingo-data prepare`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from flamingo_data import checks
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
    return checks.call_with_options(str(path), _preparation, read_config(path))


def _preparation(
    *,
    source: Any,
    visual_encoder: Any,
    output_dir: str | None = None,
    clips: Mapping[str, Any] | None = None,
    text_encoder: Any = None,
    dtype: str = "bfloat16",
    seed: int = 0,
    batch_size: int = 1,
    device: str = "auto",
    decode_threads: int = 4,
    cpu_threads: int = 1,
    storage_options: Mapping[str, Any] | None = None,
    limits: Mapping[str, float] | None = None,
) -> tuple[Extraction, str | None]:
    bounds, reader = Limits.of(limits), ClipReader(clips or {})
    visual = make_visual_encoder(visual_encoder, checks.string("device", device))
    text = _text_embedder(text_encoder, dtype=dtype, device=device)
    only, *others = make_sources(source, reader, TaskContext(), bounds, storage_options)
    if others or only.task is not reader:
        raise ConfigError("source must be one set of shards or one manifest, with no task. Prepare each by itself.")
    extraction = Extraction(
        only,
        visual,
        text,
        bounds,
        seed=checks.whole_number("seed", seed, 0),
        batch_size=checks.whole_number("batch_size", batch_size),
        decode_threads=checks.whole_number("decode_threads", decode_threads),
        cpu_threads=checks.whole_number("cpu_threads", cpu_threads),
    )
    return extraction, None if output_dir is None else checks.string("output_dir", output_dir)


def _text_embedder(setting: Any, **shared: Any) -> TextEmbedder:
    options = {"name": setting} if isinstance(setting, str) else checks.mapping("text_encoder", setting or {})
    if misplaced := next(filter(options.__contains__, shared), None):
        raise ConfigError(f"{misplaced} serves both encoders. Move it out of text_encoder, to the config's top level.")
    return checks.call_with_options("text_encoder", TextEmbedder, {**options, **shared})
