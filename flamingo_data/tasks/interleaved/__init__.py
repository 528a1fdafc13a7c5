"""Documents whose images already have their places in the text, as in OBELICS."""

from flamingo_data.tasks.interleaved.task import InterleavedTask

__all__ = ["InterleavedTask"]
