"""The `features` task: latents and text embeddings computed beforehand, in our `stored` layout or in `nemo`'s."""

from flamingo_data.tasks.features.options import FeaturesTaskOptions, make_features_task

__all__ = ["FeaturesTaskOptions", "make_features_task"]
