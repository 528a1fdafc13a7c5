"""NeMo's layout: a latent in `pth`, a padded embedding in `pickle`, and `json`. Both arrays are pickles."""

from __future__ import annotations

import io
import pickle
from typing import Any, Callable

import numpy as np
import torch

from flamingo_data.errors import BadSample
from flamingo_data.task import Sample
from flamingo_data.tasks.features.stored import Features, check_array

_ARRAY_PARTS = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
    ("torch._utils", "_rebuild_tensor_v2"),
}
# NumPy 2 renamed `core`; each release warns about or lacks the other name.
_NUMPY_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"


def is_nemo(sample: Sample) -> bool:
    return any(suffix in sample for suffix in _spellings("pth"))


def unpack(sample: Sample) -> Features:
    suffix = next(filter(sample.__contains__, _spellings("json")), "json")
    metadata = sample.json(suffix)
    if not isinstance(metadata, dict):
        raise BadSample("malformed_json", "its JSON is not an object")
    embedding = sample.member(_spellings("pickle"), "no_text_embedding")
    latent = _array("latent", _torch_load, sample.member(_spellings("pth"), "no_features"), axes=4)
    text = _array("text embedding", lambda data: _ArrayUnpickler(io.BytesIO(data)).load(), embedding, axes=2)
    # No length is stored, but the padding is exactly zero.
    used_rows = text.ne(0).any(dim=1).nonzero()
    if not len(used_rows):
        raise BadSample("bad_text_length", "its text embedding is all zeros")
    return Features(latent, text[: int(used_rows[-1]) + 1], len(text), metadata)


def _spellings(suffix: str) -> tuple[str, str]:
    return suffix, f".{suffix}"  # NeMo's writer names its members `000012..pth`.


def _array(what: str, load: Callable[[bytes], Any], data: bytes, axes: int) -> torch.Tensor:
    try:
        array = load(data)
        if isinstance(array, list) and len(array) == 1:
            array = array[0]
        if isinstance(array, np.ndarray):
            array = torch.from_numpy(array.copy())
    except Exception as error:  # A damaged pickle can raise anything.
        raise BadSample("corrupt_features", f"its {what} cannot be read: {str(error)[:200]}") from None
    if isinstance(array, torch.Tensor) and array.dim() == axes + 1:
        array = array.squeeze(0)
    check_array(what, array, axes)
    return array.detach()


def _torch_load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and nothing else, and puts those that were saved from a GPU on the CPU."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _torch_load
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is no part of an array")
        return super().find_class(module.replace("numpy._core", _NUMPY_CORE), name)
