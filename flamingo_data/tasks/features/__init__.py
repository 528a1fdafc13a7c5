"""Latents and text embeddings that were computed beforehand."""

from flamingo_data.tasks.features.task import FeaturesTask

__all__ = ["FeaturesTask"]
