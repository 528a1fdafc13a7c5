"""`Trainer(model=..., args=..., train_dataset=loader)`, and the same as a mixin for its subclasses."""

from flamingo_data.integrations.transformers.trainer import LoaderMixin, Trainer

__all__ = ["LoaderMixin", "Trainer"]
