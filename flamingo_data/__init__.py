"""A fast, deterministic, resumable WebDataset loader for multimodal training.

The names below are the public interface. They load on first use, so that the command line starts without torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

_EXPORTS = {
    "loader": ["Loader"],
    "loss": ["gather_rows", "step_loss"],
    "text.weights": ["WeightedLabels"],
    "errors": ["BadSample", "FlamingoDataError", "Skip"],
    "formats.processor.packing.check": ["check_packing"],
    "runtime.ranks": ["gather_states"],
    "stream.stats": ["flatten_stats", "sum_stats"],
    "task": ["PackableTask", "Pieces", "Sample", "Task"],
    "tasks.images": ["ImageTask"],
    "integrations.openflamingo.arguments": ["add_data_args"],
    "integrations.openflamingo.datasets": [
        "DataInfo",
        "SharedEpoch",
        "get_data",
        "get_dataset_fn",
        "get_dataset_size",
        "get_laion_dataset",
        "get_mmc4_dataset",
    ],
    "integrations.openflamingo.preprocess": [
        "filter_no_caption_or_no_image",
        "preprocess_gpt_interleaved",
        "preprocess_image",
        "preprocess_interleaved",
        "preprocess_laion_text",
    ],
    "text.embedding": ["TextEmbedder"],
    "text.labels": ["make_labels"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from flamingo_data.errors import BadSample as BadSample
    from flamingo_data.errors import FlamingoDataError as FlamingoDataError
    from flamingo_data.errors import Skip as Skip
    from flamingo_data.formats.processor.packing.check import check_packing as check_packing
    from flamingo_data.integrations.openflamingo.arguments import add_data_args as add_data_args
    from flamingo_data.integrations.openflamingo.datasets import DataInfo as DataInfo
    from flamingo_data.integrations.openflamingo.datasets import SharedEpoch as SharedEpoch
    from flamingo_data.integrations.openflamingo.datasets import get_data as get_data
    from flamingo_data.integrations.openflamingo.datasets import get_dataset_fn as get_dataset_fn
    from flamingo_data.integrations.openflamingo.datasets import get_dataset_size as get_dataset_size
    from flamingo_data.integrations.openflamingo.datasets import get_laion_dataset as get_laion_dataset
    from flamingo_data.integrations.openflamingo.datasets import get_mmc4_dataset as get_mmc4_dataset
    from flamingo_data.integrations.openflamingo.preprocess import (
        filter_no_caption_or_no_image as filter_no_caption_or_no_image,
    )
    from flamingo_data.integrations.openflamingo.preprocess import (
        preprocess_gpt_interleaved as preprocess_gpt_interleaved,
    )
    from flamingo_data.integrations.openflamingo.preprocess import preprocess_image as preprocess_image
    from flamingo_data.integrations.openflamingo.preprocess import preprocess_interleaved as preprocess_interleaved
    from flamingo_data.integrations.openflamingo.preprocess import preprocess_laion_text as preprocess_laion_text
    from flamingo_data.loader import Loader as Loader
    from flamingo_data.loss import gather_rows as gather_rows
    from flamingo_data.loss import step_loss as step_loss
    from flamingo_data.runtime.ranks import gather_states as gather_states
    from flamingo_data.stream.stats import flatten_stats as flatten_stats
    from flamingo_data.stream.stats import sum_stats as sum_stats
    from flamingo_data.task import PackableTask as PackableTask
    from flamingo_data.task import Pieces as Pieces
    from flamingo_data.task import Sample as Sample
    from flamingo_data.task import Task as Task
    from flamingo_data.tasks.images import ImageTask as ImageTask
    from flamingo_data.text.embedding import TextEmbedder as TextEmbedder
    from flamingo_data.text.labels import make_labels as make_labels
    from flamingo_data.text.weights import WeightedLabels as WeightedLabels
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
