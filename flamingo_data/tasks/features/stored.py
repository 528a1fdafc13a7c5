"""How features are stored: `KEY.json` and `KEY.safetensors`. Users keep these for years; see `FORMAT_VERSION`."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import torch

from flamingo_data import checks
from flamingo_data.errors import BadSample
from flamingo_data.task import Sample

FORMAT_VERSION = 1
SUFFIX = "safetensors"


class Features(NamedTuple):
    #: (C, T, H, W). An image has T = 1.
    latent: torch.Tensor
    #: (length, D). Padding is not stored: it is zeros, and usually most of the rows.
    text_embedding: torch.Tensor
    #: The length that the text is padded to.
    max_length: int
    metadata: dict[str, Any]


def safetensors() -> Any:
    return checks.import_extra("safetensors.torch", "features", "Storing features")


def pack(features: Features) -> dict[str, bytes]:
    """A sample's members. Their bytes depend on nothing but `features`."""
    lengths = {"text_length": len(features.text_embedding), "max_length": features.max_length}
    record = {"format": FORMAT_VERSION, **features.metadata, **lengths}
    arrays = {"latent": features.latent.contiguous(), "text_embedding": features.text_embedding.contiguous()}
    return {"json": json.dumps(record).encode(), SUFFIX: safetensors().save(arrays)}


def unpack(sample: Sample) -> Features:
    record = sample.json()
    version = record.get("format") if isinstance(record, dict) else None
    if version != FORMAT_VERSION:
        raise BadSample("unknown_format", f"its format is {version!r:.40}, and this version reads {FORMAT_VERSION}")
    load = safetensors().load
    try:
        arrays = load(sample[SUFFIX])
    except MemoryError:
        raise
    except Exception as error:  # Besides its own error, it raises torch's for an empty or unknown kind of array.
        raise BadSample("corrupt_features", str(error)) from None
    latent, text = arrays.get("latent"), arrays.get("text_embedding")
    check_array("latent", latent, axes=4)
    check_array("text embedding", text, axes=2)
    length, max_length = record.get("text_length"), record.get("max_length")
    if type(length) is not int or type(max_length) is not int or not 0 < length <= min(len(text), max_length):
        stated = f"text_length {length!r:.40} and max_length {max_length!r:.40}"
        raise BadSample("bad_text_length", f"it has {stated}, with {len(text):,} rows of text")
    return Features(latent, text[:length], max_length, record)


def check_array(what: str, array: Any, axes: int) -> None:
    if not isinstance(array, torch.Tensor) or not array.is_floating_point():
        raise BadSample("corrupt_features", f"it holds no {what} of floating-point numbers")
    if array.dim() != axes or not array.numel():
        raise BadSample("wrong_shape", f"its {what} has shape {list(array.shape)}, where {axes} axes belong")


def check_values(features: Features, max_magnitude: float | None = None) -> None:
    magnitude = features.latent.abs().max()  # One NaN makes it NaN.
    if not magnitude.isfinite():
        raise BadSample("non_finite_latent", "its latent holds NaN or infinity")
    if max_magnitude is not None and magnitude.item() > max_magnitude:
        raise BadSample("latent_too_large", f"its latent reaches {magnitude.item():g}; see the task's max_magnitude")
    if not features.text_embedding.abs().max().isfinite():
        raise BadSample("non_finite_embedding", "its text embedding holds NaN or infinity")
