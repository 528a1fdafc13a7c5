"""What all tasks of one loader share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flamingo_data.errors import MissingTokenizerError
from flamingo_data.media.recipes import Recipe
from flamingo_data.media.transform import ImageTransform
from flamingo_data.text.encoder import TextEncoder


@dataclass
class TaskContext:
    """A task keeps the parts that it needs, not the context: tasks are pickled, and a user's objects may not be."""

    tokenizer: Any = None
    image_processor: Any = None
    uint8_images: bool = False
    fast_decode: bool = False
    #: Whether a long document should become `Pieces` instead of being cut off. Only set with packing.
    split_documents: bool = False

    @cached_property
    def encoder(self) -> TextEncoder:
        if self.tokenizer is None:
            raise MissingTokenizerError(
                "This task needs a tokenizer. Pass one, or name it in the config: 'tokenizer: NAME'."
            )
        return TextEncoder(self.tokenizer)

    @cached_property
    def transform(self) -> ImageTransform:
        """The image processor; without one, CLIP's at 224 pixels."""
        processor = Recipe() if self.image_processor is None else self.image_processor
        return ImageTransform(processor, uint8=self.uint8_images, fast_decode=self.fast_decode)
