"""How features are stored: `KEY.json` and `KEY.safetensors`. Users keep these for years; see `FORMAT_VERSION`."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import torch

from flamingo_data.common import checks
from flamingo_data.errors import BadSample
from flamingo_data.task import Sample

#: It rises when an older reader would misread a sample. Arrays and fields that one may ignore leave it as it is.
FORMAT_VERSION = 1
SUFFIX = "safetensors"


class Features(NamedTuple):
    #: (C, T, H, W), the mode of the posterior and not scaled. An image has T = 1.
    latent: torch.Tensor
    #: (length, D). Masked padding is not stored: it is zeros, and usually most of the rows. None for latents alone.
    text_embedding: torch.Tensor | None
    #: The length that the text is padded to.
    max_length: int
    metadata: dict[str, Any]
    #: The posterior's standard deviation, in the latent's shape.
    posterior_std: torch.Tensor | None = None
    #: (2, C, 1 or T). A model trains on `(latent - scaling[0]) * scaling[1]`.
    scaling: torch.Tensor | None = None
    #: As `text_embedding`, of the empty prompt.
    empty_embedding: torch.Tensor | None = None


def safetensors() -> Any:
    return checks.import_extra("safetensors.torch", "features", "Storing features")


def pack(features: Features) -> dict[str, bytes]:
    """A sample's members. Their bytes depend on nothing but `features`."""
    text = features.text_embedding
    lengths = {} if text is None else {"text_length": len(text), "max_length": features.max_length}
    record = {"format": FORMAT_VERSION, **features.metadata, **lengths, "latent_shape": list(features.latent.shape)}
    arrays = {name: each.contiguous() for name, each in features._asdict().items() if isinstance(each, torch.Tensor)}
    return {"json": json.dumps(record).encode(), SUFFIX: safetensors().save(arrays)}


def read_record(sample: Sample) -> dict[str, Any]:
    record: dict[str, Any] = sample.json()
    version = record.get("format") if isinstance(record, dict) else None
    if version != FORMAT_VERSION:
        raise BadSample("unknown_format", f"its format is {version!r:.40}, and this version reads {FORMAT_VERSION}")
    return record


def has_text(record: dict[str, Any]) -> bool:
    """A sample says that it is a latent alone, so that one which has lost its embedding is not taken for that."""
    return record.get("text_encoder", "") is not None


def unpack(sample: Sample) -> Features:
    record, load = read_record(sample), safetensors().load
    try:
        arrays = load(sample[SUFFIX])
    except MemoryError:
        raise
    except Exception as error:  # Besides its own error, it raises torch's for an empty or unknown kind of array.
        raise BadSample("corrupt_features", str(error)) from None
    latent, text = arrays.get("latent"), arrays.get("text_embedding")
    check_array("latent", latent, axes=4)
    channels, frames = latent.shape[:2]
    std = _optional(arrays, "posterior_std", [latent.shape])
    scaling = _optional(arrays, "scaling", [(2, channels, 1), (2, channels, frames)])
    if text is None and not has_text(record):
        return Features(latent, None, 0, record, std, scaling)
    check_array("text embedding", text, axes=2)
    length, max_length = record.get("text_length"), record.get("max_length")
    if type(length) is not int or type(max_length) is not int or not 0 < length <= min(len(text), max_length):
        stated = f"text_length {length!r:.40} and max_length {max_length!r:.40}"
        raise BadSample("bad_text_length", f"it has {stated}, with {len(text):,} rows of text")
    empty = arrays.get("empty_embedding")
    if empty is not None:
        _optional(arrays, "empty_embedding", [(*empty.shape[:1], text.shape[1])])
    return Features(latent, text[:length], max_length, record, std, scaling, empty)


def _optional(arrays: dict[str, torch.Tensor], name: str, shapes: list[tuple[int, ...]]) -> torch.Tensor | None:
    if (array := arrays.get(name)) is not None:
        check_array(name, array, len(shapes[0]))
        if array.shape not in shapes:
            raise BadSample("wrong_shape", f"its {name} has shape {list(array.shape)}, not {list(shapes[0])}")
    return array


def check_array(what: str, array: Any, axes: int) -> None:
    if not isinstance(array, torch.Tensor) or not array.is_floating_point():
        raise BadSample("corrupt_features", f"it holds no {what} of floating-point numbers")
    if array.dim() != axes or not array.numel():
        raise BadSample("wrong_shape", f"its {what} has shape {list(array.shape)}, where {axes} axes belong")


def check_values(features: Features, max_magnitude: float | None = None) -> None:
    magnitude = features.latent.abs().max()  # One NaN makes it NaN.
    if not magnitude.isfinite() or not (features.posterior_std is None or features.posterior_std.isfinite().all()):
        raise BadSample("non_finite_latent", "its latent holds NaN or infinity")
    if max_magnitude is not None and magnitude.item() > max_magnitude:
        raise BadSample("latent_too_large", f"its latent reaches {magnitude.item():g}; see the task's max_magnitude")
    if features.text_embedding is not None and not features.text_embedding.abs().max().isfinite():
        raise BadSample("non_finite_embedding", "its text embedding holds NaN or infinity")
