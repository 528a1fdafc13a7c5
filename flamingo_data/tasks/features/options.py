"""The options of the `features` task."""

from __future__ import annotations

from typing import Annotated, Any, Optional, Union

from pydantic import Field

from flamingo_data.common.checks import Count, Flag, Positive, Probability, checked
from flamingo_data.common.model_folders import float_dtype
from flamingo_data.task import Task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.features import stored
from flamingo_data.tasks.features.buckets import BucketedFeaturesTask
from flamingo_data.tasks.features.task import FeaturesTask
from flamingo_data.tasks.video.buckets import FrameCount, ResolutionName

_BatchSizes = Annotated[dict[ResolutionName, dict[FrameCount, Count]], Field(min_length=1)]


@checked
def make_features_task(
    context: TaskContext,
    *,
    buckets: Union[Count, _BatchSizes, None] = None,
    scale_latents: Flag = False,
    sample_latents: Flag = False,
    cfg: Probability = 0.0,
    max_length: Optional[Count] = None,
    dtype: Any = None,
    max_magnitude: Optional[Positive] = 1000.0,
    allow_pickle: Flag = False,
) -> Task:
    """docs/reference/features.md explains the options."""
    stored.safetensors()
    converted = None if dtype is None else float_dtype("dtype", dtype)
    task = FeaturesTask(scale_latents, sample_latents, cfg, max_length, converted, max_magnitude, allow_pickle)
    return task if buckets is None else BucketedFeaturesTask(task, buckets)
