"""The `features` task: latents and text embeddings computed beforehand, in our `stored` layout or in `nemo`'s."""

from flamingo_data.tasks.features.task import FeaturesTask

__all__ = ["FeaturesTask"]
