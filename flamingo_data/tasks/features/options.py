"""The options of the `features` task. docs/reference/features.md explains them."""

from __future__ import annotations

from typing import Annotated, Any, Optional, Union

from pydantic import Field

from flamingo_data.common.checks import Count, Flag, Model, Positive, Probability, option
from flamingo_data.common.model_folders import float_dtype
from flamingo_data.task import Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.features import stored
from flamingo_data.tasks.features.buckets import BucketedFeaturesTask
from flamingo_data.tasks.features.task import FeaturesTask
from flamingo_data.tasks.video.buckets import FrameCount, ResolutionName

_BatchSizes = Annotated[dict[ResolutionName, dict[FrameCount, Count]], Field(min_length=1)]


class FeaturesTaskOptions(Model):
    """Latents and text embeddings that were computed beforehand."""

    buckets: Union[Count, _BatchSizes, None] = option(
        None, "Batch latents of one shape: one batch size for all, or {resolution: {frames: batch size}}."
    )
    scale_latents: Flag = option(False, "Shift and scale latents by the autoencoder's constants.")
    sample_latents: Flag = option(False, "Draw each latent from its posterior, anew in each pass.")
    cfg: Probability = option(0.0, "The share of captions that become the empty prompt.")
    max_length: Optional[Count] = option(None, "Rows that the text is padded or cut to; by default as stored.")
    dtype: Any = option(None, "The type of both arrays; by default as stored.")
    max_magnitude: Optional[Positive] = option(1000.0, "A latent with a larger value is skipped; null allows any.")
    allow_pickle: Flag = option(False, "Also read NeMo's layout, whose arrays are pickles.")


def make_features_task(context: TaskContext, options: FeaturesTaskOptions) -> Task:
    """A task that pads latents to a batch's largest, or with `options.buckets` one that batches them by shape."""
    stored.safetensors()  # A missing extra should show now, not in a worker.
    dtype = None if options.dtype is None else float_dtype("dtype", options.dtype)
    task = FeaturesTask(dtype=dtype, **options.model_dump(exclude={"buckets", "dtype"}))
    return task if options.buckets is None else BucketedFeaturesTask(task, options.buckets)
